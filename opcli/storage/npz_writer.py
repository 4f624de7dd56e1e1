"""Writes NPZ. A ZIP takes one member at a time: the largest streams in, and the others wait in a scratch file."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from opcli.host import Array
from opcli.storage.sink import Layout, RawSink, Sink

STEP = 4 << 20  # bytes


class NpzSink(Sink):
    def __init__(self, layouts: Mapping[str, Layout], attributes: Mapping[str, Any], fd: int, folder: Path) -> None:
        super().__init__(layouts)
        self._attributes, self._written = attributes, 0
        self._streamed = max(layouts, key=lambda name: layouts[name].nbytes)
        self._waiting = [name for name in layouts if name != self._streamed]
        with contextlib.ExitStack() as stack:
            self._scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            starts = list(accumulate((layouts[name].nbytes for name in self._waiting), initial=0))
            self._scratch.truncate(starts[-1])
            self._rest = RawSink(layouts, self._scratch.fileno(), dict(zip(self._waiting, starts, strict=False)))
            file = stack.enter_context(os.fdopen(fd, "wb", closefd=False))
            self._archive = stack.enter_context(zipfile.ZipFile(file, "w"))
            self._member = stack.enter_context(self._begin(self._streamed))
            self._stack = stack.pop_all()

    def _open(self, name: str) -> IO[bytes]:
        return self._archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True)

    def _begin(self, name: str) -> IO[bytes]:
        member, layout = self._open(name), self.layouts[name]
        header = {"descr": npy_format.dtype_to_descr(layout.dtype), "fortran_order": False, "shape": layout.shape}
        npy_format.write_array_header_1_0(member, header)
        return member

    def _pad_to(self, offset: int) -> None:
        while self._written < offset:
            self._written += self._member.write(bytes(min(offset - self._written, STEP)))

    def write(self, name: str, start: int, rows: Array) -> None:
        self.count(rows)
        if name != self._streamed:
            return self._rest.write(name, start, rows)
        self._pad_to(start * self.layouts[name].width * rows.itemsize)
        self._written += self._member.write(rows.reshape(-1).view(np.uint8).data)

    def close(self) -> None:
        self._pad_to(self.layouts[self._streamed].nbytes)
        self._member.close()
        for name in self._waiting:
            with self._begin(name) as member:
                for left in range(self.layouts[name].nbytes, 0, -STEP):
                    member.write(self._scratch.read(min(left, STEP)))
        for name, value in {**self._attributes, **self.totals}.items():
            with self._open(name) as member:
                npy_format.write_array(member, np.asarray(value), allow_pickle=False)
        self._stack.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stack.close()
