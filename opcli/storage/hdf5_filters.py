"""Undoes the filters of an HDF5 chunk, and refuses a chunk that does not decode to its size.

HDF5's own filters cannot be trusted with damage. The one for zstd ignores errors, the one for bzip2 can spin for ever,
and a chunk that decodes short is filled up with whatever follows it in memory.
"""

import bz2
import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from h5py import h5z

from opcli.host import Array, Shape
from opcli.kernels import native
from opcli.kernels.primitives import Matrix

BZIP2, LZF, ZSTD = 307, 32000, 32015
SHUFFLE = h5z.FILTER_SHUFFLE

_decoders = threading.local()


def interleave(start: int, stop: int, planes: Matrix, out: Matrix) -> None:
    """Undo the shuffle filter, which stores byte k of every entry in plane k."""
    for i in range(start, stop):
        value = 0
        for k in range(out.itemsize):
            value |= planes[k, i] << (8 * k)
        out[i] = value


def expand_lzf(start: int, stop: int, data: Matrix, out: Matrix) -> int:
    """Decode the bytes from `start` to `stop`. Returns the size of the result, or −1 if they are not valid.

    A control byte below 32 begins a run of literal bytes. Any other holds a length and a distance to copy from.
    """
    at = start
    size = 0
    while at < stop:
        control = data[at] + 0
        if control < 32:
            count = control + 1
            if at + 1 + count > stop or size + count > len(out):
                return -1
            for k in range(count):
                out[size + k] = data[at + 1 + k]
            at += 1 + count
        else:
            is_long = control >> 5 == 7
            last = at + 2 if is_long else at + 1
            if last >= stop:
                return -1
            count = (control >> 5) + 2 + (data[at + 1] if is_long else 0)
            distance = ((control & 31) << 8) + data[last] + 1
            if distance > size or size + count > len(out):
                return -1
            for k in range(size, size + count):
                out[k] = out[k - distance]
            at = last + 1
        size += count
    return size


def _unshuffle(data: Any, itemsize: int) -> Array:
    data = np.frombuffer(data, np.uint8)
    out = np.empty_like(data)
    count = len(data) // itemsize
    whole = count * itemsize
    args = data[:whole].reshape(itemsize, count), out[:whole].view(f"u{itemsize}")
    native.call(interleave, 0, count, args, release_gil=True)
    out[whole:] = data[whole:]
    return out


def _room(size: int) -> int:
    """The most that one filter may give for a chunk of this size. An earlier filter may have made it larger."""
    return 2 * size + 1024


def _inflate(data: Any, size: int) -> bytes:
    from zlib_ng import zlib_ng

    return zlib_ng.decompress(data, bufsize=size)


def _unzstd(data: Any, size: int) -> bytes:
    import zstandard

    if not hasattr(_decoders, "zstd"):
        _decoders.zstd = zstandard.ZstdDecompressor()
    if zstandard.frame_content_size(data) > _room(size):
        raise ValueError("a zstd chunk claims to hold more than a chunk")
    return _decoders.zstd.decompress(data, _room(size))


def _unbzip2(data: Any, size: int) -> bytes:
    decoder = bz2.BZ2Decompressor()
    decoded = decoder.decompress(data, _room(size))
    if not decoder.eof:
        raise ValueError("a bzip2 chunk does not end")
    return decoded


def _unlzf(data: Any, size: int) -> Array:
    out = np.empty(_room(size), np.uint8)
    filled = native.call(expand_lzf, 0, len(data), (np.frombuffer(data, np.uint8), out), release_gil=True)
    if filled < 0:
        raise ValueError("an lzf chunk is not valid")
    return out[:filled]


CODECS: dict[int, Callable[[Any, int], Any]] = {
    h5z.FILTER_DEFLATE: _inflate,
    BZIP2: _unbzip2,
    LZF: _unlzf,
    ZSTD: _unzstd,
}


class Pipeline(NamedTuple):
    """How the chunks of a dataset are stored. Its shapes are in the file's order of axes."""

    filters: tuple[int, ...]
    """The filters' numbers, in the order in which they were applied."""
    shape: Shape
    chunk: Shape
    itemsize: int

    @staticmethod
    def of(dataset: Any) -> "Pipeline":
        properties = dataset.get_create_plist()
        filters = tuple(properties.get_filter(at)[0] for at in range(properties.get_nfilters()))
        return Pipeline(filters, dataset.shape, properties.get_chunk(), dataset.get_type().get_size())

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.itemsize

    @property
    def is_known(self) -> bool:
        """Whether `decode` can undo all the filters.

        Shuffle alone keeps a chunk's size, so it does not tell whether an edge chunk was left unfiltered.
        """
        return set(self.filters) <= {*CODECS, SHUFFLE} and set(self.filters) != {SHUFFLE}

    def may_be_unfiltered(self, corner: Shape, stored_bytes: int) -> bool:
        """HDF5 can be told to store the chunks at a dataset's edge as they are, and h5py does not say if it was."""
        is_at_edge = any(at + size > end for at, size, end in zip(corner, self.chunk, self.shape, strict=True))
        return is_at_edge and stored_bytes == self.chunk_bytes

    def _undo(self, data: Any, skipped: int, first: int) -> Any:
        """Undo the filters from position `first` on. The bits of `skipped` mark those that a chunk did without."""
        size = self.chunk_bytes
        for position in reversed(range(first, len(self.filters))):
            if not skipped >> position & 1:
                code = self.filters[position]
                data = _unshuffle(data, self.itemsize) if code == SHUFFLE else CODECS[code](data, size)
        if set(self.filters[:first]) <= {SHUFFLE} and len(data) != size:
            raise ValueError(f"a chunk holds {len(data):,} bytes, not {size:,}")
        return data

    def decode(self, data: Any, skipped: int) -> Array:
        return np.frombuffer(self._undo(data, skipped, 0), np.uint8)

    def check(self, dataset: Any, box: Sequence[slice]) -> None:
        """Decode the chunks that meet `box` as far as the filters are known here, before HDF5 is given them."""
        unknown = [at for at, code in enumerate(self.filters) if code not in (*CODECS, SHUFFLE)]
        codecs = [at for at, code in enumerate(self.filters) if code in CODECS and at > max(unknown, default=-1)]
        if not codecs:
            return
        starts = (
            range(part.start - part.start % size, part.stop, size) for part, size in zip(box, self.chunk, strict=True)
        )
        for corner in product(*starts):
            stored = read_stored(dataset, corner)
            if stored and not self.may_be_unfiltered(corner, len(stored[1])):
                self._undo(stored[1], stored[0], codecs[0])


def read_stored(dataset: Any, corner: Shape) -> tuple[int, bytes] | None:
    """A chunk's skipped filters and its bytes. None if it was never written, or if HDF5 cannot read it either."""
    with contextlib.suppress(RuntimeError, OSError):
        return dataset.read_direct_chunk(corner)
    return None
