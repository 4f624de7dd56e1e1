"""NumPy's .npy, read without unpickling anything."""

import io
from pathlib import PurePath
from typing import IO, NamedTuple

from numpy.lib import format as npy_format

from opcli.host import DType, Shape
from opcli.storage.container import Container, OneTensor
from opcli.storage.raw import Bytes, Fortran, Raw, is_transposed

LONGEST_HEADER = 10_240  # NumPy refuses more


class Header(NamedTuple):
    shape: Shape
    """The shape as the entries lie: in reverse, if it is `transposed`."""
    transposed: bool
    dtype: DType
    length: int


def read_header(stream: IO[bytes]) -> Header:
    old = npy_format.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0)(stream)
    transposed = is_transposed(shape, fortran)
    return Header(shape[::-1] if transposed else shape, transposed, dtype, stream.tell())


def open_file(data: Bytes, label: str) -> Container:
    start = data.view(0, min(data.size, 12)).tobytes()
    length = 12 + int.from_bytes(start[8 : 10 if start[6:7] == b"\1" else 12], "little")
    header = read_header(io.BytesIO(data.view(0, min(data.size, length, LONGEST_HEADER)).tobytes()))
    stored = Raw(label, header.shape, header.dtype, data, header.length)
    return OneTensor(
        label, data.version, PurePath(label).name.removesuffix(".npy"), Fortran(stored) if header.transposed else stored
    )
