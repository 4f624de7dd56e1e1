"""The table of formats. A file is known by what it holds, whatever its name."""

import importlib
import os
import re
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opcli.errors import InputError, UnknownFormat
from opcli.storage import paddle
from opcli.storage.container import Container
from opcli.storage.raw import Bytes, LocalBytes
from opcli.storage.source import reading
from opcli.storage.versions import opened

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HEAD = 64  # bytes


class Format(NamedTuple):
    name: str
    module: str
    """A module of this package, whose `open_file(data, label)` gives a `Container`."""
    suffixes: tuple[str, ...]
    matches: Callable[[bytes, Bytes], object]
    """Given the first bytes, and the file."""
    one_tensor: bool = False
    remote: bool = False
    """Rows of it can be fetched alone."""
    writer: str = ""
    """A module of this package, whose `writing(contents, file)` gives a `Sink`, as a context manager."""
    written_as: tuple[str, ...] = ()


def _is_zip(head: bytes, data: Bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def _is_torch_zip(head: bytes, data: Bytes) -> bool:
    if not (head.startswith(b"PK\x03\x04") and len(head) > 30 and isinstance(data, LocalBytes)):
        return False
    first_name = data.view(30, min(int.from_bytes(head[26:28], "little"), data.size - 30)).tobytes()
    if first_name.endswith((b".npy", b"/data.pkl")):
        return first_name.endswith(b"/data.pkl")
    with os.fdopen(data.fd, "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def _is_hdf5(head: bytes, data: Bytes) -> bool:
    """The signature stands at 0, or after a user block of 512, 1024, ... bytes."""
    starts = (1 << power for power in range(9, max(data.size - 8, 0).bit_length()))
    return head.startswith(HDF5_SIGNATURE) or any(data.view(start, 8).tobytes() == HDF5_SIGNATURE for start in starts)


def _is_arrow(head: bytes, data: Bytes) -> bool:
    """A stream begins with a marker and the size of a schema's message. Before Arrow 0.15 it had no marker."""
    if re.match(rb"ARROW1|\xff{4}.{3}\0", head, re.S):
        return True
    try:
        size, table = struct.unpack_from("<II", head)
        fields = 4 + table - struct.unpack_from("<i", head, 4 + table)[0]  # the message is a FlatBuffer
        kind = head[4 + table + struct.unpack_from("<H", head, fields + 6)[0]]
    except (struct.error, IndexError):
        return False
    return size % 4 == 0 and 0 < table < size and fields >= 8 and kind == 1


def _is_safetensors(head: bytes, data: Bytes) -> object:
    return re.match(rb'\0{4}\{\s*["}]', head[4:]) and any(head[:4])


FORMATS = (
    Format("a PyTorch checkpoint", "checkpoint", (".pt", ".pth"), _is_torch_zip),
    Format("NPZ", "npz", (".npz",), _is_zip, writer="npz_writer", written_as=(".npz",)),
    Format(".npy", "npy", (".npy",), lambda head, _: head.startswith(b"\x93NUMPY"), one_tensor=True, remote=True),
    Format(
        "Parquet",
        "arrow",
        (".parquet", ".pq"),
        lambda head, _: head.startswith(b"PAR1"),
        writer="parquet_writer",
        written_as=(".parquet",),
    ),
    Format("Arrow", "arrow", (".arrow", ".arrows", ".feather", ".ipc"), _is_arrow),
    Format(
        "HDF5",
        "hdf5",
        (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".nc", ".nc4"),
        _is_hdf5,
        remote=True,
        writer="hdf5_writer",
        written_as=(".h5", ".hdf5"),
    ),
    Format(
        "safetensors",
        "safetensors",
        (".safetensors",),
        _is_safetensors,
        remote=True,
        writer="safetensors_writer",
        written_as=(".safetensors",),
    ),
    Format(
        "a pickled checkpoint", "checkpoint", (".pdparams", ".pdopt"), lambda head, _: re.match(b"\x80[\2-\5]", head)
    ),
    Format("a Paddle variable", "paddle", (), paddle.looks_like, one_tensor=True, remote=True),
)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
WRITERS = {suffix: each.writer for each in FORMATS for suffix in each.written_as}
FOREIGN = {
    b"MATLAB 5": "a MATLAB file older than v7.3. Save it with save(..., '-v7.3')",
    b"CDF": "a classic netCDF file. Convert it with `nccopy -k nc4`",
    b"FEA1": "a Feather file of version 1. Save it again with pyarrow, which writes version 2",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def format_of(data: Bytes, label: str) -> Format:
    head = data.view(0, min(data.size, HEAD)).tobytes()
    if found := next((each for each in FORMATS if each.matches(head, data)), None):
        return found
    if not head:
        raise UnknownFormat(f"{label} is empty: it was cut short at 0 bytes")
    for magic, kind in FOREIGN.items():
        if head.startswith(magic):
            raise UnknownFormat(f"{label} is {kind}", may_hold_tensors=True)
    *others, last = (each.name for each in FORMATS)
    raise UnknownFormat(f"{label} is damaged, or in another format than {', '.join(others)} or {last}")


def open_as(found: Format, data: Bytes, label: str) -> Container:
    return importlib.import_module(f"opcli.storage.{found.module}").open_file(data, label)


def open_file(path: Path) -> Container:
    label = str(path)
    if not os.path.isfile(path):
        raise InputError(
            f"{label} is not a regular file" if os.path.exists(path) else f"{label}: there is no such file"
        )
    with reading(label):
        data = LocalBytes(opened(path))
        return open_as(format_of(data, label), data, label)


def is_named_like_tensors(path: Path) -> bool:
    """._x is what macOS leaves beside x."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith("._")
