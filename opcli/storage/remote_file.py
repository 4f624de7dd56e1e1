"""A remote file as a file object, from which a format's library reads its headers and its chunks."""

import gc
import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opcli.host import Array, threads
from opcli.host.forks import ProcessSetting
from opcli.storage.raw import Bytes

PAGE = 1024  # small reads are rounded to this, and kept


def _pause_collector() -> Callable[[], object]:
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    return resume


collector_paused = ProcessSetting(_pause_collector)
"""Surrounds any use of a remote file by h5py, which holds its global lock while it waits for the network.

Freeing an h5py object takes that lock, so a garbage collection on fsspec's thread would stall the read.
"""


class RemoteFile(io.RawIOBase):
    def __init__(self, data: Bytes) -> None:
        self.data = data
        self._position = 0
        self._pages: dict[int, bytes] = {}
        self._starts: list[int] = []
        self._ready: dict[int, Array] = {}
        self._decoy: Array | None = None
        self._wanted: list[tuple[int, int]] = []

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.data.size}[whence]
        return self._position

    def _bytes(self, start: int, size: int) -> Any:
        if at := bisect_right(self._starts, start):
            inside = self._ready[self._starts[at - 1]][start - self._starts[at - 1] :][:size]
            if len(inside) == size:
                return inside.data
        if size > PAGE:
            return self.data.view(start, size).data
        pages = range(start - start % PAGE, start + size, PAGE)
        if missing := [page for page in pages if page not in self._pages]:
            fresh = self.data.view(missing[0], min(missing[-1] + PAGE, self.data.size) - missing[0]).tobytes()
            self._pages |= {page: fresh[page - missing[0] :][:PAGE] for page in missing}
        return b"".join(self._pages[page] for page in pages)[start % PAGE :][:size]

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self.data.size - self._position), 0)
        if size and self._decoy is not None and np.shares_memory(np.frombuffer(buffer, np.uint8), self._decoy):
            self._wanted.append((self._position, size))
        elif size:
            memoryview(buffer).cast("B")[:size] = self._bytes(self._position, size)
        self._position += size
        return size

    @contextmanager
    def noting(self, decoy: Array) -> Iterator[list[tuple[int, int]]]:
        """Reads into `decoy` fetch nothing. Their (offset, size) go into the list."""
        self._decoy = decoy
        self._wanted = []
        try:
            yield self._wanted
        finally:
            self._decoy = None

    def fetch(self, places: list[tuple[int, int]], largest: int) -> list[Array]:
        """Fetch these (offset, size) at once, merged where close. Until `forget`, h5py reads them from here too."""
        merged: list[list[int]] = []
        for offset, size in sorted(places):
            if merged and offset - merged[-1][1] <= self.data.gap and offset + size - merged[-1][0] <= largest:
                merged[-1][1] = offset + size
            else:
                merged.append([offset, offset + size])

        def fetch_one(span: list[int]) -> None:
            self._ready[span[0]] = self.data.view(span[0], span[1] - span[0])

        threads.each(merged, fetch_one, self.data.concurrency)
        self._starts = sorted(self._ready)
        return [np.frombuffer(self._bytes(*place), np.uint8) for place in places]

    def forget(self) -> None:
        self._starts = []
        self._ready = {}
