"""NumPy's .npz, read without unpickling anything. Each member's checksum is verified."""

import math
import zipfile
from typing import Any

import numpy as np

from opcli.errors import Damaged, InputError, NotNumbers
from opcli.host import Array, buffers, memory
from opcli.host.forks import cached_property
from opcli.storage.container import Container, Values, require_scalar
from opcli.storage.npy import Header, read_header
from opcli.storage.raw import Fortran, LocalBytes, Raw
from opcli.storage.source import WINDOW, Access, ArraySource, Linear, Source, reading
from opcli.storage.zips import Archive

SMALL = 1 << 20  # bytes; such a member is read, and its checksum verified, as soon as it is opened


class Compressed(Linear):
    """A compressed member, inflated from its start onwards. zipfile checks the checksum at the end."""

    gap = WINDOW
    storage = "compressed"
    is_direct = False

    def __init__(self, label: str, header: Header, archive: Archive, info: zipfile.ZipInfo) -> None:
        super().__init__(label, header.shape, header.dtype)
        self._header = header
        self._archive = archive
        self._info = info
        self._stream = archive.zip.open(info)
        self._last = np.empty(0, np.uint8)
        self._verified = False

    def _fill(self, offset: int, buffer: Array) -> None:
        if offset < self._stream.tell():
            self._stream = self._archive.zip.open(self._info)
        while (skip := min(offset - self._stream.tell(), SMALL)) > 0:
            if not self._stream.read(skip):
                raise EOFError("the member ends early")
        for at in range(0, len(buffer), SMALL):
            size = min(len(buffer) - at, SMALL)
            buffer[at : at + size] = np.frombuffer(self._stream.read(size), np.uint8, size)

    def entries(self, first: int, count: int, access: Access) -> Array:
        """The end of each read is kept, since the next may begin with the same row."""
        size = self.dtype.itemsize
        buffer = buffers.empty((count * size,), np.uint8)
        offset = self._header.length + first * size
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
        data = self._archive.member(self._info, self.label)
        self._verified = True
        return Raw(self.label, self.shape, self.dtype, data, self._header.length)

    def entries(self, first: int, count: int, access: Access) -> Array:
        return self._raw.entries(first, count, access)


class Npz(Container):
    def __init__(self, data: LocalBytes, label: str) -> None:
        super().__init__(label, data.version)
        self._archive = Archive(data)
        self._members: dict[str, list[zipfile.ZipInfo]] = {}
        for info in (info for info in self._archive.zip.infolist() if not info.is_dir()):
            self._members.setdefault(info.filename.removesuffix(".npy"), []).append(info)
        if (names := self._archive.zip.namelist()) and not any(name.endswith(".npy") for name in names):
            raise InputError(f"{label} is a ZIP archive with no .npy member. Unpack it, or save the tensors as NPZ")

    def names(self) -> list[str]:
        return list(self._members)

    def _header(self, name: str) -> tuple[zipfile.ZipInfo, Header]:
        info, *others = self._members[name]
        if others:
            raise InputError(f"{self.label} holds {len(others) + 1} members that are all named {name}")
        with self._archive.zip.open(info) as stream:
            if not info.filename.endswith(".npy") and not stream.peek(6).startswith(b"\x93NUMPY"):  # type: ignore[attr-defined]
                raise NotNumbers(f"{self.label_of(name)} is not a .npy member", text=True)
            return info, read_header(stream)

    def _load(self, info: zipfile.ZipInfo, header: Header) -> Array:
        entries = np.frombuffer(self._archive.zip.read(info), header.dtype, math.prod(header.shape), header.length)
        return entries.reshape(header.shape).T if header.transposed else entries.reshape(header.shape)

    def _open(self, name: str) -> Source:
        label = self.label_of(name)
        info, header = self._header(name)
        claimed = header.length + Source(label, header.shape, header.dtype).nbytes
        if min(header.shape, default=0) < 0 or claimed > info.file_size or not self._archive.can_hold(info):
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
            stored = Raw(label, header.shape, header.dtype, self._archive.member(info, label), header.length)
        else:
            stored = (Unpacked if header.transposed else Compressed)(label, header, self._archive, info)
        return Fortran(stored) if header.transposed else stored

    def values(self, name: str) -> Values:
        """Text is held whole."""
        with reading(self.label_of(name)):
            info, header = self._header(name)
            if header.dtype.kind not in "SU" or not header.shape:
                return super().values(name)
            memory.require(info.file_size, self.label_of(name))
            texts = self._load(info, header)
            texts = np.char.decode(texts, "utf-8") if header.dtype.kind == "S" else texts
        return Values(len(texts), lambda: iter([texts]))

    def _value(self, name: str) -> Any:
        info, header = self._header(name)
        require_scalar(self.label_of(name), header.shape)
        if header.dtype.hasobject or info.file_size > SMALL:
            raise InputError(f"{self.label_of(name)} is a Python object, which is not unpickled. Save a number or text")
        return self._load(info, header)

    def close(self) -> None:
        super().close()
        self._archive.close()


open_file = Npz
