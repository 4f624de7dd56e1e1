"""NumPy's .npz, read without unpickling anything. Each member's checksum is verified."""

import math
import os
import struct
import zipfile
from typing import Any

import numpy as np

from opcli.errors import Damaged, InputError, NotNumbers
from opcli.host import Array, buffers
from opcli.host.forks import cached_property
from opcli.storage.npy import Header, read_header
from opcli.storage.raw import Fortran, LocalBytes, Raw
from opcli.storage.scratch import Scratch
from opcli.storage.source import WINDOW, Access, ArraySource, Container, Linear, Source, reading, require_scalar

SMALL = 1 << 20  # bytes; such a member is read, and its checksum verified, as soon as it is opened
MOST_DEFLATED = 1032  # the highest ratio that deflate can reach
LOCAL_HEADER, LONGEST_DESCRIPTOR = 30, 24  # bytes before a member's name, and after its data


class Stored(Raw):
    """An uncompressed member: mapped like any raw tensor, with the checksum kept up as the entries go by."""

    def __init__(self, label: str, header: Header, data: LocalBytes, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(label, header.shape, header.dtype, data, start + header.length)
        self._summed, self._end, self._crc, self._expected = start, start + info.file_size, 0, info.CRC

    def _sum(self, data: Array) -> None:
        from zlib_ng import zlib_ng

        self._crc, self._summed = zlib_ng.crc32(data.data, self._crc), self._summed + len(data)

    def _sum_up_to(self, end: int) -> None:
        with reading(self.label):
            while self._summed < end:
                self._sum(self.data.view(self._summed, min(end - self._summed, WINDOW)))

    def entries(self, first: int, count: int, access: Access) -> Array:
        values, start = super().entries(first, count, access), self.offset + first * self.dtype.itemsize
        self._sum_up_to(start)
        if self._summed < start + values.nbytes:
            self._sum(values.view(np.uint8)[self._summed - start :])
        return values

    def verify(self) -> None:
        super().verify()
        self._sum_up_to(self._end)
        if self._crc != self._expected:
            raise Damaged(f"{self.label} is damaged: it fails its checksum (CRC-32)")


class Compressed(Linear):
    """A compressed member, inflated from its start onwards. zipfile checks the checksum at the end."""

    gap, storage, is_direct = WINDOW, "compressed", False

    def __init__(self, label: str, header: Header, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        super().__init__(label, header.shape, header.dtype)
        self._header, self._archive, self._info = header, archive, info
        self._stream, self._last, self._verified = archive.open(info), np.empty(0, np.uint8), False

    def _fill(self, offset: int, buffer: Array) -> None:
        if offset < self._stream.tell():
            self._stream = self._archive.open(self._info)
        while (skip := min(offset - self._stream.tell(), SMALL)) > 0:
            if not self._stream.read(skip):
                raise EOFError("the member ends early")
        for at in range(0, len(buffer), SMALL):
            size = min(len(buffer) - at, SMALL)
            buffer[at : at + size] = np.frombuffer(self._stream.read(size), np.uint8, size)

    def entries(self, first: int, count: int, access: Access) -> Array:
        """The end of each read is kept, since the next may begin with the same row."""
        size = self.dtype.itemsize
        buffer, offset = buffers.empty((count * size,), np.uint8), self._header.length + first * size
        with reading(self.label):
            back = self._stream.tell() - offset
            again = (
                self._last[len(self._last) - back :][: len(buffer)] if 0 < back <= len(self._last) else self._last[:0]
            )
            buffer[: len(again)] = again
            if len(again) < len(buffer):
                self._fill(offset + len(again), buffer[len(again) :])
                self._last = buffer[-max(min(self.row_bytes, 4 * SMALL), 64) :].copy()
        return buffer.view(self.dtype)

    def verify(self) -> None:
        super().verify()
        with reading(self.label):
            while not self._verified and self._stream.read(SMALL):
                self._last = self._last[:0]
        self._verified = True


class Unpacked(Compressed):
    """In Fortran order each row is spread over the whole member, so it goes to a scratch file first."""

    @cached_property
    def _raw(self) -> Raw:
        scratch = Scratch(self.label)
        with reading(self.label), self._archive.open(self._info) as stream:
            while data := stream.read(SMALL):
                scratch.append(data)
        self._verified = True
        return Raw(self.label, self.shape, self.dtype, scratch, self._header.length)

    def entries(self, first: int, count: int, access: Access) -> Array:
        return self._raw.entries(first, count, access)


class Npz(Container):
    def __init__(self, data: LocalBytes, label: str) -> None:
        super().__init__(label, data.version)
        self._file = os.fdopen(data.fd, "rb", closefd=False)
        self._archive, self._data = zipfile.ZipFile(self._file), data
        self._members: dict[str, list[zipfile.ZipInfo]] = {}
        self._starts: dict[int, int] = {}
        self._check_directory()
        for info in (info for info in self._archive.infolist() if not info.is_dir()):
            self._members.setdefault(info.filename.removesuffix(".npy"), []).append(info)
        if (names := self._archive.namelist()) and not any(name.endswith(".npy") for name in names):
            torch = any(name.endswith("data.pkl") for name in names)
            kind = "a PyTorch file, which is a pickle" if torch else "a ZIP archive with no .npy member"
            raise InputError(f"{label} is {kind}. Save the tensors as NPZ, HDF5 or safetensors")

    def _check_directory(self) -> None:
        """The directory has no checksum, so it is held against the members' own headers. Else one could vanish."""
        end = 0
        for info in (*sorted(self._archive.infolist(), key=lambda info: info.header_offset), None):
            start = info.header_offset if info else self._archive.start_dir
            if start - end > LONGEST_DESCRIPTOR and b"PK\3\4" in self._data.view(end, LONGEST_DESCRIPTOR + 1).tobytes():
                raise ValueError("its directory leaves a member out")
            if info:
                name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
                header = self._data.view(start, LOCAL_HEADER + len(name)).tobytes()
                lengths = struct.unpack_from("<HH", header, LOCAL_HEADER - 4)
                if (lengths[0], header[LOCAL_HEADER:]) != (len(name), name):
                    raise ValueError(f"its directory lists {info.filename}, which is not that member's own name")
                self._starts[start] = start + LOCAL_HEADER + sum(lengths)
                end = self._starts[start] + info.compress_size

    def names(self) -> list[str]:
        return list(self._members)

    def _header(self, name: str) -> tuple[zipfile.ZipInfo, Header]:
        info, *others = self._members[name]
        if others:
            raise InputError(f"{self.label} holds {len(others) + 1} members that are all named {name}")
        with self._archive.open(info) as stream:
            if not info.filename.endswith(".npy") and not stream.peek(6).startswith(b"\x93NUMPY"):  # type: ignore[attr-defined]
                raise NotNumbers(f"{self.label_of(name)} is not a .npy member", text=True)
            return info, read_header(stream)

    def _load(self, info: zipfile.ZipInfo, header: Header) -> Array:
        entries = np.frombuffer(self._archive.read(info), header.dtype, math.prod(header.shape), header.length)
        return entries.reshape(header.shape).T if header.transposed else entries.reshape(header.shape)

    def _open(self, name: str) -> Source:
        label, (info, header) = self.label_of(name), self._header(name)
        claimed = header.length + Source(label, header.shape, header.dtype).nbytes
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MOST_DEFLATED}.get(info.compress_type, math.inf)
        if min(header.shape, default=0) < 0 or not claimed <= info.file_size <= ratio * self._data.size:
            raise Damaged(
                f"{label} is damaged or cut short: its header claims the shape {list(header.shape)}, "
                "which is more than the file holds"
            )
        if info.file_size <= SMALL:
            source = ArraySource(label, self._load(info, header))
            source.storage = Compressed.storage if info.compress_type else source.storage
            return source
        stored: Linear
        if info.compress_type == zipfile.ZIP_STORED:
            stored = Stored(label, header, self._data, self._starts[info.header_offset], info)
        else:
            stored = (Unpacked if header.transposed else Compressed)(label, header, self._archive, info)
        return Fortran(stored) if header.transposed else stored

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
        self._file.close()


open_file = Npz
