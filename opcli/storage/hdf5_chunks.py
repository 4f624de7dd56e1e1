"""A chunked HDF5 dataset. Its index is read once, and each chunk is decoded once, on any core.

h5py decodes on one core and under a lock, so it is left only the chunks whose filters or type are not known here.
"""

import contextlib
import math
import threading
from collections.abc import Callable
from opcli.host.forks import cached_property
from typing import Any

import numpy as np
from h5py import h5i, h5z

from opcli.errors import InputError
from opcli.host import Array, Shape, distinct, threads
from opcli.kernels import native
from opcli.kernels.primitives import Matrix
from opcli.storage.chunks import Chunks
from opcli.storage.hdf5_datasets import Library
from opcli.storage.raw import Bytes, Scratch
from opcli.storage.source import PLAIN, WINDOW, Access, Source, reading

MOST_KEPT = 128 << 20  # bytes of decoded chunks; where a block touches more, they go to a scratch file
LEAST_FOR_H5PY = 32 << 10  # bytes; it takes smaller chunks quicker all at once
MOST_LISTED = 1 << 25  # chunks
LARGEST_REQUEST = 4 << 20
OFFSET, SIZE, SKIPPED = range(3)  # the columns of the index. A chunk that was never written has the size 0.
ZSTD = 32015

_decoders = threading.local()


def interleave(start: int, stop: int, planes: Matrix, out: Matrix) -> None:
    """Undo the shuffle filter, which stores byte k of every entry in plane k."""
    for i in range(start, stop):
        value = 0
        for k in range(out.itemsize):
            value |= planes[k, i] << (8 * k)
        out[i] = value


def _unshuffle(data: Any, size: int, itemsize: int) -> Any:
    data = np.frombuffer(data, np.uint8)
    count, out = len(data) // itemsize, np.empty_like(data)
    whole = count * itemsize
    native.call(interleave, True, 0, count, (data[:whole].reshape(itemsize, count), out[:whole].view(f"u{itemsize}")))
    out[whole:] = data[whole:]
    return out


def _inflate(data: Any, size: int, itemsize: int) -> Any:
    from zlib_ng import zlib_ng

    return zlib_ng.decompress(data, bufsize=size)


def _unzstd(data: Any, size: int, itemsize: int) -> Any:
    if not hasattr(_decoders, "zstd"):
        import zstandard

        _decoders.zstd = zstandard.ZstdDecompressor()
    return _decoders.zstd.decompress(data, 2 * size + 1024)


CODECS: dict[int, Callable[[Any, int, int], Any]] = {
    h5z.FILTER_DEFLATE: _inflate,
    h5z.FILTER_SHUFFLE: _unshuffle,
    ZSTD: _unzstd,
}


class Decoding(Chunks):
    """Keeps the chunks that a read leaves unfinished. This one has h5py decode them."""

    gap = 256 << 10

    def __init__(self, library: Library, chunk: Shape) -> None:
        order, size = -1 if library.reverse else 1, library.dtype.itemsize
        strides = [math.prod(chunk[::order][axis + 1 :]) * size for axis in range(len(chunk))][::order]
        super().__init__(library.label, library.shape, library.dtype, chunk, strides)
        self.library, self.storage, self.order = library, library.storage, order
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
        values, decoded = self.library.box(index, PLAIN), np.zeros(self.chunk[:: self.order], self.dtype)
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
        listed, scratch = numbers.tolist(), self._scratch
        known = self._kept if scratch is None else self._unpacked
        fresh = self.decode(np.array([number for number in listed if number not in known], np.int64), access)
        if scratch is not None:
            for number, decoded in fresh.items():
                self._unpacked[number] = scratch.size
                scratch.write(scratch.size, decoded)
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
    low, high = int(offsets.min()), int(offsets.max()) + size
    window = data.view(low, high - low, scattered=high - low > 2 * needed)
    return offsets + (window.ctypes.data - low), window


class Indexed(Decoding):
    """Its chunks are found through the index, and decoded by the codecs' own libraries."""

    def __init__(self, library: Library, chunk: Shape, filters: list[int], data: Bytes) -> None:
        super().__init__(library, chunk)
        self.filters, self.data = filters, data

    @cached_property
    def _index(self) -> Array | None:
        """None if the library's list of chunks does not agree with its own reads, as in some of its versions."""
        dataset, found = self.library.dataset, list[Any]()
        dataset.chunk_iter(lambda info: found.extend((*info[0], info[2], info[3], info[1])))
        listed = np.array(found, np.int64).reshape(-1, len(self.shape) + 3)
        corners, stored = listed[:, :-3], listed[:, -3:]
        if (corners[:, :: self.order] >= self.shape).any() or (corners[:, :: self.order] % self.chunk).any():
            return None
        sample = np.linspace(0, len(listed) - 1, min(len(listed), 5)).astype(int)
        expected = [self._direct(corners[at]) for at in sample]
        for base in dict.fromkeys((0, self._user_block())):
            places = [(int(stored[at, OFFSET]) + base, int(stored[at, SIZE])) for at in sample]
            if (stored[:, :2].sum(1) + base <= self.data.size).all() and [
                self.data.view(*place).tobytes() for place in places
            ] == expected:
                index = np.zeros((math.prod(self.grid), 3), np.int64)
                index[np.ravel_multi_index(tuple((corners[:, :: self.order] // self.chunk).T), self.grid)] = (
                    stored + np.array([base, 0, 0])
                )
                return index
        return None

    def _direct(self, corner: Array) -> bytes | None:
        with contextlib.suppress(RuntimeError, OSError):
            return bytes(self.library.dataset.read_direct_chunk(tuple(corner.tolist()))[1])
        return None

    def _user_block(self) -> int:
        return int(h5i.get_file_id(self.library.dataset).get_create_plist().get_userblock())

    def stored(self, numbers: Array) -> Array | None:
        """The index's rows for these chunks."""
        return None if self._index is None else self._index[numbers]

    def fetch(self, stored: Array) -> list[Array]:
        """The bytes of each chunk."""
        low, high = int(stored[:, OFFSET].min()), int((stored[:, OFFSET] + stored[:, SIZE]).max())
        window = self.data.view(low, high - low, scattered=high - low > 2 * stored[:, SIZE].sum())
        return [window[offset - low : offset - low + size] for offset, size, _ in stored.tolist()]

    def _decoded(self, data: Any, skipped: int) -> Array | None:
        stored = len(data)
        try:
            for position, code in reversed(list(enumerate(self.filters))):
                data = data if skipped >> position & 1 else CODECS[code](data, self.chunk_bytes, self.dtype.itemsize)
        except Exception:  # h5py then either reads it or says what is wrong with it
            return None
        if self.chunk_bytes not in (len(data), stored):  # HDF5 would fill the rest with whatever follows in memory
            raise InputError(f"{self.label} is damaged: a chunk holds {len(data):,} bytes, not {self.chunk_bytes:,}")
        return np.frombuffer(data, np.uint8) if len(data) == self.chunk_bytes else None

    def decode(self, numbers: Array, access: Access) -> dict[int, Array]:
        with reading(self.label):
            if not len(numbers) or (stored := self.stored(numbers)) is None:
                return super().decode(numbers, access)
            is_written = stored[:, SIZE] > 0
            tasks = (
                list(
                    zip(
                        numbers[is_written].tolist(),
                        self.fetch(stored[is_written]),
                        stored[is_written, SKIPPED].tolist(),
                        strict=True,
                    )
                )
                if is_written.any()
                else []
            )
        chunks: dict[int, Any] = {}

        def decode_some(some: list[tuple[int, Array, int]]) -> None:
            chunks.update((number, self._decoded(data, skipped)) for number, data, skipped in some)

        step = max((256 << 10) // self.chunk_bytes, 1)
        threads.each(
            (tasks[at : at + step] for at in range(0, len(tasks), step)),
            decode_some,
            access.threads if self.chunk_bytes >= 8192 else 1,
        )
        chunks |= {number: self.through_h5py(number) for number, chunk in chunks.items() if chunk is None}
        if len(unwritten := numbers[~is_written].tolist()):
            chunks |= dict.fromkeys(unwritten, self._filled(unwritten[0]))
        return chunks

    def _filled(self, number: int) -> Array:
        """A chunk that was never written. It holds one value."""
        return np.tile(self.through_h5py(number)[: self.dtype.itemsize], math.prod(self.chunk))


class Unfiltered(Indexed):
    """Its chunks are used where they lie in the file."""

    def begin_box(self, touched: list[range]) -> None:
        self._last_band, self._most_kept = -1, 0

    def addresses(self, numbers: Array, needed: int, access: Access) -> tuple[Array, object]:
        with reading(self.label):
            if (stored := self.stored(numbers)) is None or not np.isin(stored[:, SIZE], (0, self.chunk_bytes)).all():
                return super().addresses(numbers, needed, access)
            is_written, addresses, window, fill = stored[:, SIZE] > 0, np.empty(len(numbers), np.int64), None, None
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

    def __init__(
        self, library: Library, chunk: Shape, filters: list[int], data: Bytes, reader: Any, is_known: bool
    ) -> None:
        super().__init__(library, chunk, filters, data)
        self._reader, self._is_known, self._ready = reader, is_known, dict[int, Array]()

    def stored(self, numbers: Array) -> Array:
        decoy, stored = np.empty(2 * self.chunk_bytes + 4096, np.uint8), np.zeros((len(numbers), 3), np.int64)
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

    def _decoded(self, data: Any, skipped: int) -> Array | None:
        return super()._decoded(data, skipped) if self._is_known else None

    def decode(self, numbers: Array, access: Access) -> dict[int, Array]:
        ready = {number: self._ready[number] for number in numbers.tolist() if number in self._ready}
        try:
            return ready | super().decode(numbers[~np.isin(numbers, list(ready))], access)
        finally:
            self._reader.forget()

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        """Many bands are fetched together, so that their requests overlap."""
        taken, bands, across = (
            np.empty((len(rows), *self.shape[1:]), self.dtype),
            distinct(rows // self.chunk[0]),
            math.prod(self.grid[1:]),
        )
        step = 4 * WINDOW // (across * self.chunk_bytes)
        if step == 0:
            return super().take(rows, access)
        for some in (bands[at : at + step] for at in range(0, len(bands), step)):
            part = slice(*np.searchsorted(rows, [some[0] * self.chunk[0], (some[-1] + 1) * self.chunk[0]]))
            self._ready = self.decode((some[:, None] * across + np.arange(across)).ravel(), access)
            taken[part], self._ready = super().take(rows[part], access), {}
        return taken


def chunked(library: Library, chunk: Shape, filters: list[int], is_plain: bool, data: Bytes, reader: Any) -> Source:
    # The shuffle filter alone cannot tell an edge chunk that was stored without filters, as a codec can.
    is_known = is_plain and set(filters) <= CODECS.keys() and set(filters) != {h5z.FILTER_SHUFFLE}
    if reader:
        return Remote(library, chunk, filters, data, reader, is_known)
    decoding = Decoding(library, chunk)
    if is_known and math.prod(decoding.grid) <= MOST_LISTED and hasattr(library.dataset, "chunk_iter"):
        return (Indexed if filters else Unfiltered)(library, chunk, filters, data)
    return decoding if decoding.chunk_bytes >= LEAST_FOR_H5PY else library
