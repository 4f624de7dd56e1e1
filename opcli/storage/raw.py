"""Tensors that lie uncompressed in a file. They are mapped in windows, so only what is touched is read."""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from opcli.errors import Damaged
from opcli.host import Array, DType
from opcli.host.memory import format_size
from opcli.storage.chunks import Chunks
from opcli.storage.source import PLAIN, WINDOW, Access, Linear, Source, reading
from opcli.storage.versions import Version

MAP_FROM = 256 << 10  # bytes; a copy of less costs less than a mapping
MADV_POPULATE_READ = 22  # Linux 5.14
SMALL = 1 << 20  # bytes; NumPy transposes this much sooner than a kernel loads


class Bytes(Protocol):
    """A file, or a URL."""

    size: int
    gap: int
    concurrency: int
    version: Version | None

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        """Exactly `size` bytes, as uint8."""

    def verify(self) -> None:
        """Refuse them if they fail a checksum."""


class LocalBytes:
    gap = 64 << 10
    concurrency = 1

    def __init__(self, version: Version) -> None:
        assert version.fd is not None
        self.version: Version | None = version
        self.fd = version.fd
        self.size = version.state[1]
        self._keeps_fd = version

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        if size < MAP_FROM:
            return np.frombuffer(os.pread(self.fd, size, offset), np.uint8, size)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        window = mmap.mmap(self.fd, lead + size, access=mmap.ACCESS_READ, offset=offset - lead)
        with contextlib.suppress(OSError):  # only advice
            if scattered:
                window.madvise(mmap.MADV_RANDOM)
            elif sys.platform == "linux" and size <= 16 * WINDOW:
                window.madvise(MADV_POPULATE_READ)
        return np.frombuffer(window, np.uint8, size, lead)

    def verify(self) -> None:
        pass


class Part:
    """A range of other bytes."""

    def __init__(self, data: Bytes, start: int, size: int) -> None:
        if start + size > data.size:
            raise ValueError(f"it ends {start + size - data.size:,} bytes early")
        self.size = size
        self.gap = data.gap
        self.concurrency = data.concurrency
        self.version = data.version
        self._data = data
        self._start = start

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        if offset + size > self.size:
            raise ValueError("a member of it ends early")
        return self._data.view(self._start + offset, size, scattered)

    def verify(self) -> None:
        self._data.verify()


class Raw(Linear):
    def __init__(self, label: str, shape: Sequence[int], dtype: DType, data: Bytes, offset: int) -> None:
        super().__init__(label, shape, dtype)
        self.data = data
        self.offset = offset
        self.gap = data.gap
        self.concurrency = data.concurrency
        if min(self.shape, default=0) < 0 or offset + self.nbytes > data.size:
            raise Damaged(
                f"{label} is damaged or cut short: its header claims the shape {list(shape)}, "
                f"but the file holds only {format_size(max(data.size - offset, 0))} for it"
            )

    def entries(self, first: int, count: int, access: Access) -> Array:
        size = self.dtype.itemsize
        with reading(self.label):
            return self.data.view(self.offset + first * size, count * size, access.scattered).view(self.dtype)

    def verify(self) -> None:
        super().verify()
        self.data.verify()


class Fortran(Chunks):
    """A tensor whose axes lie in reverse. Each slab of its last axis counts as a chunk."""

    storage = "Fortran order"

    def __init__(self, stored: Linear) -> None:
        shape = stored.shape[::-1]
        size = stored.dtype.itemsize
        step = min(max(WINDOW // 2 // max(stored.row_bytes, 1), 1), shape[-1])
        strides = [math.prod(shape[:axis]) * size for axis in range(len(shape))]
        super().__init__(stored.label, shape, stored.dtype, (*shape[:-1], step), strides)
        self._stored = stored
        self.gap = WINDOW

    def addresses(self, numbers: Array, needed: int, access: Access) -> tuple[Array, object]:
        first = int(numbers[0]) * self.chunk[-1]
        stop = min((int(numbers[-1]) + 1) * self.chunk[-1], self.shape[-1])
        slabs = self._stored.read(first, stop, Access(access.threads, 2 * needed < len(numbers) * self.chunk_bytes))
        return slabs.ctypes.data + (numbers - numbers[0]) * self.chunk_bytes, slabs

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        return (
            self._stored.read(0, self._stored.rows, PLAIN).T[index]
            if self.nbytes <= SMALL
            else super().box(index, access)
        )

    def transposed(self) -> Source:
        self._stored.files = self.files
        return self._stored

    def verify(self) -> None:
        super().verify()
        self._stored.verify()


def is_transposed(shape: Sequence[int], fortran: bool) -> bool:
    """Whether the order makes a difference."""
    return fortran and 0 not in shape and sum(size > 1 for size in shape) > 1
