"""The ways to read an HDF5 dataset: mapped, inflated on every core, or through h5py."""

import contextlib
import importlib
import math
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5z

from opcli.errors import InputError
from opcli.host import Array, buffers, distinct, memory, threads
from opcli.storage.raw import LocalBytes, Raw
from opcli.storage.remote_file import RemoteFile
from opcli.storage.source import WINDOW, Source, check_type, reading

LARGEST_BAND = 128 << 20  # bytes


def _is_plain(dataset: Any) -> bool:
    """Its bytes in the file are NumPy's bytes."""
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


def open_dataset(dataset: Any, label: str, reverse: bool, remote: RemoteFile | None) -> Source:
    """`reverse` gives the axes in the opposite order, as MATLAB shows them."""
    check_type(label, dataset.dtype)
    if remote and (dataset.is_virtual or dataset.external):
        raise InputError(f"{label} keeps its values in other files, which a remote shard may not")
    if dataset.chunks:
        return RemoteChunked(dataset, label, reverse, remote) if remote else Chunked(dataset, label, reverse)
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() and not dataset.external else None
    if offset is None or not _is_plain(dataset):
        return Library(dataset, label, reverse)
    data = remote.data if remote else LocalBytes(Path(dataset.file.filename))
    return Raw(label, dataset.shape[:: -1 if reverse else 1], dataset.dtype, data, offset, reverse)


class Library(Source):
    """Read through h5py."""

    gap = 64 << 10

    def __init__(self, dataset: Any, label: str, reverse: bool) -> None:
        super().__init__(label, dataset.shape[:: -1 if reverse else 1], dataset.dtype)
        self.dataset, self.reverse = dataset, reverse
        if dataset.is_virtual:
            self.storage = "virtual"
            importlib.import_module("hdf5plugin")  # its sources may need any filter
        elif not dataset.chunks and not dataset.external and not dataset.id.get_storage_size():
            self.unwritten = self.nbytes

    def read(self, start: int, stop: int) -> Array:
        with reading(self.label):
            if not self.shape:
                return np.asarray(self.dataset[()]).reshape(1)[start:stop]
            return self.dataset[..., start:stop].T if self.reverse else self.dataset[start:stop]


class Chunked(Library):
    """Reads whole bands of chunks and keeps what is left over, so none is inflated twice wherever blocks end."""

    def __init__(self, dataset: Any, label: str, reverse: bool) -> None:
        super().__init__(dataset, label, reverse)
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(i) for i in range(properties.get_nfilters())]
        self.filters = [code for code, *_ in filters]
        if not all(map(h5z.filter_avail, self.filters)):
            importlib.import_module("hdf5plugin")
        names = [name.decode(errors="replace").partition(";")[0] or str(code) for code, _, _, name in filters]
        for code, name in zip(self.filters, names, strict=True):
            if not h5z.filter_avail(code):
                raise InputError(f"{label} is compressed with the HDF5 filter {name} ({code}), which is not installed")
        self.chunks, self.chunk_bytes = dataset.chunks, math.prod(dataset.chunks) * self.dtype.itemsize
        memory.require(2 * self.chunk_bytes, f"one chunk of {label}")
        self.storage = ", ".join([f"chunks {'×'.join(map(str, self.chunks[:: -1 if reverse else 1]))}", *names])
        self.band = self.chunks[-1 if reverse else 0]
        self._kept_from, self._kept = 0, np.empty((0, *self.shape[1:]), self.dtype)

    @cached_property
    def unwritten(self) -> int:  # type: ignore[override]
        count = math.prod(-(-size // chunk) for size, chunk in zip(self.dataset.shape, self.chunks, strict=True))
        with reading(self.label):
            return min((count - self.dataset.id.get_num_chunks()) * self.chunk_bytes, self.nbytes)

    def corners(self, start: int, stop: int) -> Iterator[tuple[int, ...]]:
        """Of the chunks that hold these rows."""
        axes = [range(0, size, chunk) for size, chunk in zip(self.dataset.shape, self.chunks, strict=True)]
        axes[-1 if self.reverse else 0] = range(start - start % self.band, stop, self.band)
        return product(*axes)

    def _inflate(self, start: int, rows: Array) -> None:
        """Fill `rows`, which has the file's order of axes. h5py inflates on one core and under a lock."""
        origin, size = [0] * len(self.shape), self.dtype.itemsize
        origin[-1 if self.reverse else 0] = start

        def inflate(corner: tuple[int, ...]) -> None:
            skipped, data = self.dataset.id.read_direct_chunk(corner)
            for position, code in reversed(list(enumerate(self.filters))):
                if skipped >> position & 1:
                    continue
                if code == h5z.FILTER_DEFLATE:
                    data = zlib.decompress(data, bufsize=self.chunk_bytes)
                else:
                    data = np.stack(list(np.frombuffer(data, np.uint8).reshape(size, -1)), 1).data
            low = [at - first for at, first in zip(corner, origin, strict=True)]
            target = rows[tuple(slice(max(at, 0), at + extent) for at, extent in zip(low, self.chunks, strict=True))]
            inside = (slice(max(-at, 0), max(-at, 0) + extent) for at, extent in zip(low, target.shape, strict=True))
            run = f"V{target.shape[-1] * size}"  # NumPy copies a short last axis far quicker as one item
            target.view(run)[...] = np.frombuffer(data, self.dtype).reshape(self.chunks)[tuple(inside)].view(run)

        # Chunks that lie side by side share cache lines, so threads take them from different rows.
        corners = self.corners(start, start + rows.shape[-1 if self.reverse else 0])
        with reading(self.label):
            threads.each(sorted(corners, key=lambda corner: corner[::-1]), inflate, self.threads)

    def _fetch(self, start: int, stop: int, kept: Array) -> Array:
        """Rows of which the first ones are `kept`."""
        gzip = self.filters in ([h5z.FILTER_DEFLATE], [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE])
        worthwhile = self.threads > 1 and self.chunk_bytes >= 8192 and stop > start
        if not (gzip and worthwhile and not self.remote and _is_plain(self.dataset) and not self.unwritten):
            fresh = super().read(start + len(kept), stop)
            return np.concatenate([kept, fresh], dtype=self.dtype) if len(kept) else fresh
        shape = stop - start, *self.shape[1:]
        rows = buffers.empty(shape[::-1], self.dtype).T if self.reverse else buffers.empty(shape, self.dtype)
        rows[: len(kept)] = kept
        self._inflate(start + len(kept), rows[len(kept) :].T if self.reverse else rows[len(kept) :])
        return rows

    def read(self, start: int, stop: int) -> Array:
        if self.band * self.row_bytes > LARGEST_BAND or not self.filters:
            return self._fetch(start, stop, self._kept[:0])
        kept = self._kept[start - self._kept_from :] if start >= self._kept_from else self._kept[:0]
        if len(kept) < stop - start:
            kept = self._fetch(start, min(stop + -stop % self.band, self.rows), kept)
            self._kept_from, self._kept = stop - 1, kept[stop - 1 - start :].copy()
        return kept[: stop - start]

    def runs(self, rows: Array) -> list[tuple[int, int]]:
        """Rows of one band are read together, and no band is read that holds none."""
        bands = rows // self.band
        window = bands // max(WINDOW // max(self.band * self.row_bytes, 1), 1)
        if self.band * self.row_bytes > LARGEST_BAND or not (self.filters or self.remote):
            return super().runs(rows)
        cuts = (np.flatnonzero((np.diff(bands) > 1) | (np.diff(window) > 0)) + 1).tolist()
        return list(zip([0, *cuts], [*cuts, len(rows)], strict=True)) if len(rows) else []


class RemoteChunked(Chunked):
    """h5py asks for one chunk at a time, so those that it will need are fetched together beforehand."""

    remote = True

    def __init__(self, dataset: Any, label: str, reverse: bool, file: RemoteFile) -> None:
        super().__init__(dataset, label, reverse)
        self._file = file

    def _ranges(self, starts: list[int]) -> list[tuple[int, int]]:
        """Where the chunks of these bands lie. HDF5's own query walks the whole index, and a read only one branch."""
        decoy = np.empty(2 * self.chunk_bytes + 4096, np.uint8)
        with reading(self.label), self._file.noting(decoy) as ranges:
            for corner in (corner for start in starts for corner in self.corners(start, start + 1)):
                with contextlib.suppress(RuntimeError):  # it was never written
                    self.dataset.id.read_direct_chunk(corner, out=decoy)
        return ranges

    def take(self, rows: Array) -> Array:
        taken, bands = np.empty((len(rows), *self.shape[1:]), self.dtype), distinct(rows // self.band)
        memory.require(self.band * self.row_bytes, f"one band of the chunks of {self.label}")
        step = max(4 * WINDOW // max(self.band * self.row_bytes, 1), 1)
        for at in range(0, len(bands), step):
            starts = (bands[at : at + step] * self.band).tolist()
            part = slice(*np.searchsorted(rows, [starts[0], starts[-1] + self.band]))
            with self._file.prefetched(self._ranges(starts)):
                taken[part] = super().take(rows[part])
        return taken
