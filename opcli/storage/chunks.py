"""Reads any box of a tensor that lies in equal chunks, on all cores, straight into the result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opcli.host import Array, DType, Shape, buffers
from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Matrix, copy_strided, present, transpose
from opcli.kernels.signature import scratch
from opcli.storage.source import PLAIN, Access, Source

MOST_AT_ONCE = 64 << 20  # bytes of chunks that are mapped or decoded together
MOST_CHUNKS = 1 << 16  # that are looked up together
LINES = 256  # that are copied from one chunk before the next; their part of the result stays in the cache
# For each axis: where the box begins in its first chunk, its size, the chunk's size; and the strides in a chunk, in
# the result (both in bytes) and in the list of chunks.
BEGIN, SIZE, CHUNK, IN_CHUNK, IN_RESULT, IN_LIST = range(6)


class Squares(NamedTuple):
    """For chunks in which the last axis but one runs fastest."""

    like: Matrix
    """Any array of the item's size, or None for other chunks."""
    sources: Matrix
    """Scratch for the addresses of LANES columns."""


def assemble(start: int, stop: int, axes: Matrix, addresses: Matrix, item: int, result: int, squares: Squares) -> None:
    """Over the lines of the box, along its last axis. An item is `item` bytes, and `result` is an address."""
    last = len(axes) - 1
    line = start
    while line < stop:
        number = 0
        within = 0
        to = result
        rest = line
        count = min(stop - line, LINES)
        for axis in range(last - 1, -1, -1):
            rest, at = divmod(rest, axes[axis, SIZE])
            chunk, inside = divmod(axes[axis, BEGIN] + at, axes[axis, CHUNK])
            number += chunk * axes[axis, IN_LIST]
            within += inside * axes[axis, IN_CHUNK]
            to += at * axes[axis, IN_RESULT]
            if axis == last - 1:
                count = min(count, axes[axis, SIZE] - at, axes[axis, CHUNK] - inside)
        column = 0
        inside = axes[last, BEGIN]
        while column < axes[last, SIZE]:
            if present(squares.like) and min(count, axes[last, SIZE] - column) >= LANES:
                for k in range(LANES):
                    chunk, place = divmod(inside + k, axes[last, CHUNK])
                    squares.sources[k] = addresses[number + chunk] + within + place * axes[last, IN_CHUNK]
                for at in range(0, count, LANES):
                    first = min(at, count - LANES)
                    step = axes[last - 1, IN_RESULT]
                    transpose(to + column * item + first * step, step, squares.sources, first * item, squares.like)
                column += LANES
                number += (inside + LANES) // axes[last, CHUNK]
                inside = (inside + LANES) % axes[last, CHUNK]
                continue
            run = min(axes[last, SIZE] - column, axes[last, CHUNK] - inside) if axes[last, IN_CHUNK] == item else 1
            source = addresses[number] + within + inside * axes[last, IN_CHUNK]
            copy_strided(
                to + column * item, axes[last - 1, IN_RESULT], source, axes[last - 1, IN_CHUNK], run * item, count
            )
            column += run
            inside += run
            if inside == axes[last, CHUNK]:
                number += 1
                inside = 0
        line += count


class Chunks(Source):
    is_direct = False

    def __init__(self, label: str, shape: Sequence[int], dtype: DType, chunk: Shape, strides: Sequence[int]) -> None:
        """`strides` are those within a chunk."""
        super().__init__(label, shape, dtype)
        self.chunk = chunk
        self.strides = strides
        self.chunk_bytes = math.prod(chunk) * dtype.itemsize
        self.grid = tuple(-(-size // extent) for size, extent in zip(self.shape, chunk, strict=True))

    def addresses(self, numbers: Array, needed: int, access: Access) -> tuple[Array, object]:
        """Where these chunks, numbered in C order, lie decoded in memory; and what keeps them there.

        `needed` bytes of them will be used.
        """
        raise NotImplementedError

    def begin_box(self, touched: list[range]) -> None:
        """A box is about to be read that touches these chunks along each axis."""

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.box((slice(start, stop),), access)

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        ranges = [range(part.start, part.stop) for part in index] + [range(size) for size in self.shape[len(index) :]]
        result = buffers.empty(tuple(map(len, ranges)), self.dtype)
        if result.size:
            self.begin_box(self._touched(ranges))
            self._fill(result, ranges, access)
        return result

    def _touched(self, ranges: list[range]) -> list[range]:
        return [
            range(each.start // size, (each.stop - 1) // size + 1)
            for each, size in zip(ranges, self.chunk, strict=True)
        ]

    def _fill(self, result: Array, ranges: list[range], access: Access) -> None:
        touched = self._touched(ranges)
        counts = list(map(len, touched))
        if math.prod(counts) > min(max(MOST_AT_ONCE // self.chunk_bytes, 1), MOST_CHUNKS):
            axis = next(axis for axis, count in enumerate(counts) if count > 1)
            edge = touched[axis][counts[axis] // 2] * self.chunk[axis]
            whole = ranges[axis]
            for half in (range(whole.start, edge), range(edge, whole.stop)):
                part = result[(*[slice(None)] * axis, slice(half.start - whole.start, half.stop - whole.start))]
                self._fill(part, [*ranges[:axis], half, *ranges[axis + 1 :]], access)
            return
        numbers = np.ravel_multi_index(
            np.ix_(*(np.arange(each.start, each.stop) for each in touched)), self.grid
        ).ravel()
        addresses, kept = self.addresses(numbers, result.nbytes, access)
        axes = [
            [
                each.start % self.chunk[axis],
                len(each),
                self.chunk[axis],
                self.strides[axis],
                result.strides[axis],
                math.prod(counts[axis + 1 :]),
            ]
            for axis, each in enumerate(ranges)
        ]
        item = self.dtype.itemsize
        if len(axes) == 1:
            axes.append([0, 1, 1, item, item, 1])
        # Last axes that are whole, and lie alike in a chunk and in the result, count as one item.
        while (
            len(axes) > 2
            and axes[-1][SIZE] == axes[-1][CHUNK]
            and counts[len(axes) - 1] == 1
            and axes[-1][IN_CHUNK] == item
            and axes[-2][IN_RESULT] == item * axes[-1][SIZE]
        ):
            item *= axes.pop()[SIZE]
        lines = math.prod(axis[SIZE] for axis in axes[:-1])
        is_transposed = axes[-2][IN_CHUNK] == item != axes[-1][IN_CHUNK] and item in (2, 4, 8)
        squares = Squares(np.empty(0, f"u{item}") if is_transposed else None, scratch(1, LANES, np.int64))
        args = np.array(axes), addresses, item, result.ctypes.data, squares
        Threads(access.threads).run(assemble, lines, 2 * result.nbytes / lines, *args)
        del kept
