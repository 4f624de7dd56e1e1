"""Tensors that lie uncompressed in a file. They are mapped in windows, so only what is touched is read."""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType
from opcli.host.memory import format_size
from opcli.storage.source import WINDOW, Source, reading

MAP_FROM = 256 << 10  # bytes; a copy of less costs less than a mapping
MADV_POPULATE_READ = 22  # Linux 5.14


class Bytes(Protocol):
    size: int
    gap: int
    concurrency: int

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        """Exactly `size` bytes, as uint8."""


class LocalBytes:
    gap, concurrency = 64 << 10, 1

    def __init__(self, file: Path | int) -> None:
        self._fd = os.dup(file) if isinstance(file, int) else os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)
        self.size = os.fstat(self._fd).st_size

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        if size < MAP_FROM:
            return np.frombuffer(os.pread(self._fd, size, offset), np.uint8, size)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        window = mmap.mmap(self._fd, lead + size, access=mmap.ACCESS_READ, offset=offset - lead)
        with contextlib.suppress(OSError):  # only advice
            if scattered:
                window.madvise(mmap.MADV_RANDOM)
            elif sys.platform == "linux" and size <= 16 * WINDOW:
                window.madvise(MADV_POPULATE_READ)
        return np.frombuffer(window, np.uint8, size, lead)


class Raw(Source):
    def __init__(
        self, label: str, shape: Sequence[int], dtype: DType, data: Bytes, offset: int, fortran: bool = False
    ) -> None:
        super().__init__(label, shape, dtype)
        self.data, self.offset = data, offset
        self.fortran = fortran and sum(size > 1 for size in shape) > 1
        self.gap, self.concurrency = WINDOW if self.fortran else data.gap, data.concurrency
        self.storage = "Fortran order" if self.fortran else "contiguous"
        if min(self.shape, default=0) < 0 or offset + self.nbytes > data.size:
            raise InputError(
                f"{label} is damaged or cut short: its header claims the shape {list(shape)}, "
                f"but the file holds only {format_size(max(data.size - offset, 0))} for it"
            )

    def _entries(self, first: int, count: int, scattered: bool) -> Array:
        size = self.dtype.itemsize
        with reading(self.label):
            return self.data.view(self.offset + first * size, count * size, scattered).view(self.dtype)

    def read(self, start: int, stop: int) -> Array:
        rows = stop - start
        if not self.fortran or rows == 0:
            return self._entries(start * self.width, rows * self.width, self.scattered).reshape(rows, *self.shape[1:])
        # The rows are a stripe of each column. Map a few columns at a time.
        columns, size = np.empty((self.width, rows), self.dtype), self.dtype.itemsize
        step = math.ceil(WINDOW / (self.rows * size))
        for first in range(0, self.width, step):
            count = min(step, self.width - first)
            span = self._entries(first * self.rows + start, (count - 1) * self.rows + rows, False)
            columns[first : first + count] = np.ndarray((count, rows), self.dtype, span, 0, (self.rows * size, size))
        return columns.reshape(*self.shape[:0:-1], rows).T
