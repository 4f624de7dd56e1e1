"""A chunked HDF5 dataset. Its index is read once, and each chunk is decoded once, on any core.

h5py decodes on one core and under a lock, so it is left only the chunks whose filters or type are not known here.
"""

import contextlib
import math
from typing import Any

import numpy as np

from opcli.host import Array, Shape, distinct, threads
from opcli.host.forks import cached_property
from opcli.storage.chunks import Chunks
from opcli.storage.hdf5_filters import Pipeline
from opcli.storage.hdf5_index import OFFSET, SIZE, SKIPPED, ChunkIndex
from opcli.storage.hdf5_library import Library
from opcli.storage.raw import Bytes
from opcli.storage.scratch import Scratch
from opcli.storage.source import PLAIN, WINDOW, Access, Source, reading

MOST_KEPT = 128 << 20  # bytes of decoded chunks; where a block touches more, they go to a scratch file
LEAST_FOR_H5PY = 32 << 10  # bytes; it takes smaller chunks quicker all at once
MOST_LISTED = 1 << 32  # chunks
LARGEST_REQUEST = 4 << 20


class Decoding(Chunks):
    """Keeps the chunks that a read leaves unfinished. This one has h5py decode them."""

    gap = 256 << 10

    def __init__(self, library: Library, chunk: Shape) -> None:
        order = -1 if library.reverse else 1
        size = library.dtype.itemsize
        strides = [math.prod(chunk[::order][axis + 1 :]) * size for axis in range(len(chunk))][::order]
        super().__init__(library.label, library.shape, library.dtype, chunk, strides)
        self.library = library
        self.storage = library.storage
        self.order = order
        self._kept: dict[int, Array] = {}
        self._scratch: Scratch | None = None
        self._unpacked: dict[int, int] = {}

    def unwritten(self) -> int:
        return self.library.unwritten()

    def corner(self, number: int) -> Shape:
        return tuple(int(at) * size for at, size in zip(np.unravel_index(number, self.grid), self.chunk, strict=True))

    def through_h5py(self, number: int) -> Array:
        index = tuple(
            slice(at, min(at + size, end))
            for at, size, end in zip(self.corner(number), self.chunk, self.shape, strict=True)
        )
        values = self.library.box(index, PLAIN)
        decoded = np.zeros(self.chunk[:: self.order], self.dtype)
        (decoded.T if self.library.reverse else decoded)[tuple(map(slice, values.shape))] = values
        return decoded.reshape(-1).view(np.uint8)

    def decode(self, numbers: Array, access: Access) -> dict[int, Array]:
        return {number: self.through_h5py(number) for number in numbers.tolist()}

    def begin_box(self, touched: list[range]) -> None:
        """The next read may begin with this one's last row, so the last band of chunks is kept."""
        self._last_band = touched[0][-1]
        # A band that has several rows is gone through once for each of them, if reads take parts of rows.
        self._most_kept = math.prod(self.grid[1:] if self.chunk[0] > 1 else map(len, touched[1:]))
        if self._most_kept * self.chunk_bytes > max(MOST_KEPT, self.chunk_bytes) and self._scratch is None:
            self._scratch = Scratch(self.label)

    def addresses(self, numbers: Array, needed: int, access: Access) -> tuple[Array, object]:
        listed = numbers.tolist()
        scratch = self._scratch
        known = self._kept if scratch is None else self._unpacked
        fresh = self.decode(np.array([number for number in listed if number not in known], np.int64), access)
        if scratch is not None:
            for number, decoded in fresh.items():
                self._unpacked[number] = scratch.size
                scratch.append(decoded)
            return mapped(scratch, np.array([self._unpacked[number] for number in listed]), self.chunk_bytes, needed)
        chunks = [fresh[number] if number in fresh else self._kept[number] for number in listed]
        for at in np.flatnonzero(numbers // math.prod(self.grid[1:]) == self._last_band).tolist():
            self._kept[listed[at]] = chunks[at]
        for number in list(self._kept)[: max(len(self._kept) - self._most_kept, 0)]:
            del self._kept[number]
        return np.array([chunk.__array_interface__["data"][0] for chunk in chunks]), chunks

    def runs(self, rows: Array) -> list[tuple[int, int]]:
        """Rows of one band of chunks are read together, and no band is read that holds none."""
        if (band_bytes := self.chunk[0] * self.row_bytes) > WINDOW or not len(rows):
            return super().runs(rows)
        bands = rows // self.chunk[0]
        cuts = (np.flatnonzero((np.diff(bands) > 1) | (np.diff(bands // (WINDOW // band_bytes)) > 0)) + 1).tolist()
        return list(zip([0, *cuts], [*cuts, len(rows)], strict=True))


def mapped(data: Bytes, offsets: Array, size: int, needed: int) -> tuple[Array, object]:
    """The addresses of these places in a file, through one mapping, of which `needed` bytes will be touched."""
    low = int(offsets.min())
    high = int(offsets.max()) + size
    window = data.view(low, high - low, scattered=high - low > 2 * needed)
    return offsets + (window.ctypes.data - low), window


class Indexed(Decoding):
    """A dataset whose chunks are found through the index, and decoded by the codecs' own libraries."""

    def __init__(self, library: Library, chunk: Shape, pipeline: Pipeline, data: Bytes) -> None:
        super().__init__(library, chunk)
        self.pipeline = pipeline
        self.data = data

    @cached_property
    def _index(self) -> ChunkIndex:
        return ChunkIndex(self.library, self.chunk, self.grid, self.data)

    def stored(self, numbers: Array) -> Array | None:
        """The index's rows for these chunks, or None if only h5py can find them."""
        return self._index.rows(numbers) if self._index.is_usable else None

    def fetch(self, stored: Array) -> list[Array]:
        """The bytes of each chunk."""
        low = int(stored[:, OFFSET].min())
        high = int((stored[:, OFFSET] + stored[:, SIZE]).max())
        window = self.data.view(low, high - low, scattered=high - low > 2 * stored[:, SIZE].sum())
        return [window[offset - low : offset - low + size] for offset, size, _ in stored.tolist()]

    def _is_for_h5py(self, number: int, size: int) -> bool:
        return size == self.chunk_bytes and self.pipeline.may_be_unfiltered(self.corner(number)[:: self.order], size)

    def decode(self, numbers: Array, access: Access) -> dict[int, Array]:
        chunks: dict[int, Array] = {}

        def decode_some(some: list[tuple[int, Array, int]]) -> None:
            for number, data, skipped in some:
                if not self._is_for_h5py(number, len(data)):
                    chunks[number] = self.pipeline.decode(data, skipped)

        with reading(self.label):
            if not len(numbers) or (stored := self.stored(numbers)) is None:
                return super().decode(numbers, access)
            is_written = stored[:, SIZE] > 0
            written = numbers[is_written].tolist()
            stored = stored[is_written]
            tasks = list(zip(written, self.fetch(stored) if written else [], stored[:, SKIPPED].tolist(), strict=True))
            step = max((256 << 10) // self.chunk_bytes, 1)
            batches = (tasks[at : at + step] for at in range(0, len(tasks), step))
            threads.each(batches, decode_some, access.threads if self.chunk_bytes >= 8192 else 1)
        chunks |= {number: self.through_h5py(number) for number in written if number not in chunks}
        if unwritten := numbers[~is_written].tolist():
            chunks |= dict.fromkeys(unwritten, self._filled(unwritten[0]))
        return chunks

    def _filled(self, number: int) -> Array:
        """A chunk that was never written. It holds one value."""
        return np.tile(self.through_h5py(number)[: self.dtype.itemsize], math.prod(self.chunk))


class Unfiltered(Indexed):
    """A dataset without filters, whose chunks are used where they lie in the file."""

    def begin_box(self, touched: list[range]) -> None:
        self._last_band = -1
        self._most_kept = 0

    def addresses(self, numbers: Array, needed: int, access: Access) -> tuple[Array, object]:
        with reading(self.label):
            if (stored := self.stored(numbers)) is None or not np.isin(stored[:, SIZE], (0, self.chunk_bytes)).all():
                return super().addresses(numbers, needed, access)
            is_written = stored[:, SIZE] > 0
            addresses = np.empty(len(numbers), np.int64)
            window = None
            fill = None
            if is_written.any():
                addresses[is_written], window = mapped(self.data, stored[is_written, OFFSET], self.chunk_bytes, needed)
            if not is_written.all():
                addresses[~is_written] = (fill := self._filled(int(numbers[is_written.argmin()]))).ctypes.data
        return addresses, (window, fill)

    def runs(self, rows: Array) -> list[tuple[int, int]]:
        return Source.runs(self, rows)


class Remote(Indexed):
    """Walking a remote index would fetch all of it, so only the branches that lead to the chunks in use are read."""

    remote = True

    def __init__(self, library: Library, chunk: Shape, pipeline: Pipeline, data: Bytes, reader: Any) -> None:
        super().__init__(library, chunk, pipeline, data)
        self._reader = reader
        self._ready: dict[int, Array] = {}

    def stored(self, numbers: Array) -> Array:
        decoy = np.empty(2 * self.chunk_bytes + 4096, np.uint8)
        stored = np.zeros((len(numbers), 3), np.int64)
        with self._reader.noting(decoy) as places:
            for row, number in zip(stored, numbers.tolist(), strict=True):
                with contextlib.suppress(RuntimeError):  # it was never written
                    row[SKIPPED] = self.library.dataset.read_direct_chunk(
                        self.corner(number)[:: self.order], out=decoy
                    )[0]
                    row[:SKIPPED] = places.pop()
                if self.data.failure:  # type: ignore[attr-defined]
                    raise self.data.failure  # type: ignore[attr-defined]
        return stored

    def fetch(self, stored: Array) -> list[Array]:
        return self._reader.fetch([(offset, size) for offset, size, _ in stored.tolist()], LARGEST_REQUEST)

    def _is_for_h5py(self, number: int, size: int) -> bool:
        return not (self.library.is_plain and self.pipeline.is_known) or super()._is_for_h5py(number, size)

    def decode(self, numbers: Array, access: Access) -> dict[int, Array]:
        ready = {number: self._ready[number] for number in numbers.tolist() if number in self._ready}
        try:
            return ready | super().decode(numbers[~np.isin(numbers, list(ready))], access)
        finally:
            self._reader.forget()

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        """Many bands are fetched together, so that their requests overlap."""
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        bands = distinct(rows // self.chunk[0])
        across = math.prod(self.grid[1:])
        step = 4 * WINDOW // (across * self.chunk_bytes)
        if step == 0:
            return super().take(rows, access)
        for some in (bands[at : at + step] for at in range(0, len(bands), step)):
            part = slice(*np.searchsorted(rows, [some[0] * self.chunk[0], (some[-1] + 1) * self.chunk[0]]))
            self._ready = self.decode((some[:, None] * across + np.arange(across)).ravel(), access)
            taken[part] = super().take(rows[part], access)
            self._ready = {}
        return taken


def chunked(library: Library, chunk: Shape, pipeline: Pipeline, data: Bytes, reader: Any) -> Source:
    if reader:
        return Remote(library, chunk, pipeline, data, reader)
    decoding = Decoding(library, chunk)
    can_list = math.prod(decoding.grid) <= MOST_LISTED and hasattr(library.dataset, "chunk_iter")
    if library.is_plain and pipeline.is_known and can_list:
        return (Indexed if pipeline.filters else Unfiltered)(library, chunk, pipeline, data)
    return decoding if decoding.chunk_bytes >= LEAST_FOR_H5PY else library
