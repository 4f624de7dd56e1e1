"""NumPy's .npy and .npz, read without unpickling anything."""

import math
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from opcli.errors import InputError
from opcli.host import Array, DType, Shape
from opcli.storage.raw import Bytes, LocalBytes, Raw
from opcli.storage.source import WINDOW, ArraySource, Container, OneTensor, Source, reading, require_scalar

SMALL = 1 << 20  # bytes; such a member is read, and its checksum verified, as soon as it is opened
MOST_DEFLATED = 1032  # the highest ratio that deflate can reach


class Header(NamedTuple):
    shape: Shape
    fortran: bool
    dtype: DType
    length: int


def read_header(stream: IO[bytes]) -> Header:
    old = npy_format.read_magic(stream) == (1, 0)
    fields = (npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0)(stream)
    return Header(*fields, stream.tell())


def open_npy(file: Any, data: Bytes, label: str, name: str) -> Container:
    file.seek(0)
    shape, fortran, dtype, length = read_header(file)
    return OneTensor(label, name, Raw(label, shape, dtype, data, length, fortran))


class Stored(Raw):
    """An uncompressed member: mapped like any raw tensor, with the checksum kept up as the rows go by."""

    def __init__(self, label: str, header: Header, data: LocalBytes, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(label, header.shape, header.dtype, data, start + header.length, header.fortran)
        self._summed, self._end, self._crc, self._expected = start, start + info.file_size, 0, info.CRC

    def _sum_up_to(self, end: int) -> None:
        with reading(self.label):
            while self._summed < end:
                size = min(end - self._summed, WINDOW)
                self._crc = zlib.crc32(self.data.view(self._summed, size).data, self._crc)
                self._summed += size

    def read(self, start: int, stop: int) -> Array:
        self._sum_up_to(self.offset + stop * self.row_bytes)
        return super().read(start, stop)

    def verify(self) -> None:
        self._sum_up_to(self._end)
        if self._crc != self._expected:
            raise InputError(f"{self.label} is damaged: it fails its checksum (CRC-32)")


class Deflated(Source):
    """A compressed member, inflated from its start onwards. zipfile checks the checksum at the end."""

    gap, storage = WINDOW, "compressed"

    def __init__(self, label: str, header: Header, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        super().__init__(label, header.shape, header.dtype)
        self._header, self._archive, self._info = header, archive, info
        self._stream, self._last_row, self._verified = archive.open(info), np.empty(0, np.uint8), False

    def _fill(self, offset: int, buffer: Array) -> None:
        if offset < self._stream.tell():
            self._stream = self._archive.open(self._info)
        while (skip := min(offset - self._stream.tell(), SMALL)) > 0:
            if not self._stream.read(skip):
                raise EOFError("the member ends early")
        for at in range(0, len(buffer), SMALL):
            size = min(len(buffer) - at, SMALL)
            buffer[at : at + size] = np.frombuffer(self._stream.read(size), np.uint8, size)

    @cached_property
    def _unpacked(self) -> Raw:
        """In Fortran order each row is spread over the whole member, so it goes to a scratch file first."""
        with tempfile.TemporaryFile() as scratch, self._archive.open(self._info) as stream:
            scratch.writelines(iter(lambda: stream.read(SMALL), b""))
            scratch.flush()
            self._verified = True
            return Raw(self.label, self.shape, self.dtype, LocalBytes(scratch.fileno()), self._header.length, True)

    def read(self, start: int, stop: int) -> Array:
        with reading(self.label):
            if self._header.fortran:
                return self._unpacked.read(start, stop)
            buffer = np.empty((stop - start) * self.row_bytes, np.uint8)
            offset = self._header.length + start * self.row_bytes
            again = len(self._last_row) if stop > start and offset + self.row_bytes == self._stream.tell() else 0
            buffer[:again] = self._last_row[:again]
            self._fill(offset + again, buffer[again:])
            self._last_row = buffer[len(buffer) - self.row_bytes :].copy() if stop > start else buffer
            return buffer.view(self.dtype).reshape(stop - start, *self.shape[1:])

    def verify(self) -> None:
        with reading(self.label):
            while not self._verified and self._stream.read(SMALL):
                self._last_row = self._last_row[:0]
        self._verified = True


class Npz(Container):
    def __init__(self, path: Path, label: str) -> None:
        super().__init__(label, path)
        self._archive, self._data = zipfile.ZipFile(path), LocalBytes(path)
        self._members: dict[str, list[zipfile.ZipInfo]] = {}
        for info in self._archive.infolist():
            if info.filename.endswith(".npy"):
                self._members.setdefault(info.filename.removesuffix(".npy"), []).append(info)
        if not self._members and (others := self._archive.namelist()):
            torch = any(name.endswith("data.pkl") for name in others)
            kind = "a PyTorch file, which is a pickle" if torch else "a ZIP archive with no .npy member"
            raise InputError(f"{label} is {kind}. Save the tensors as NPZ, HDF5 or safetensors")

    def names(self) -> list[str]:
        return list(self._members)

    def _header(self, name: str) -> tuple[zipfile.ZipInfo, Header]:
        info, *others = self._members[name]
        if others:
            raise InputError(f"{self.label} holds {len(others) + 1} members that are all named {name}")
        with self._archive.open(info) as stream:
            return info, read_header(stream)

    def _load(self, info: zipfile.ZipInfo, header: Header) -> Array:
        entries = np.frombuffer(self._archive.read(info), header.dtype, math.prod(header.shape), header.length)
        return entries.reshape(header.shape, order="F" if header.fortran else "C")

    def _check_size(self, label: str, info: zipfile.ZipInfo, shape: Sequence[int], claimed: int) -> None:
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MOST_DEFLATED}.get(info.compress_type, math.inf)
        if min(shape, default=0) < 0 or not claimed <= info.file_size <= ratio * self._data.size:
            raise InputError(
                f"{label} is damaged or cut short: its header claims the shape {list(shape)}, "
                "which is more than the file holds"
            )

    def _open(self, name: str) -> Source:
        label, (info, header) = self.label_of(name), self._header(name)
        self._check_size(label, info, header.shape, header.length + Source(label, header.shape, header.dtype).nbytes)
        if info.file_size <= SMALL:
            source = ArraySource(label, self._load(info, header))
            source.storage = Deflated.storage if info.compress_type else source.storage
            return source
        if info.compress_type != zipfile.ZIP_STORED:
            return Deflated(label, header, self._archive, info)
        # The data follows the member's local header: 30 bytes that end with the lengths of two more fields.
        lengths = struct.unpack("<HH", self._data.view(info.header_offset + 26, 4).data)
        return Stored(label, header, self._data, info.header_offset + 30 + sum(lengths), info)

    def _value(self, name: str) -> Any:
        info, header = self._header(name)
        require_scalar(self.label_of(name), header.shape)
        if header.dtype.hasobject or info.file_size > SMALL:
            raise InputError(
                f"{self.label_of(name)} is a Python object, and no input is unpickled. Save a number or text"
            )
        return self._load(info, header)

    def close(self) -> None:
        super().close()
        self._archive.close()
