"""Going through tensors of one shape together, in bounded memory, whatever that shape is."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from opcli.host import Array, threads, widened
from opcli.storage.source import PLAIN, Access, Source

T = TypeVar("T")
WINDOW = 4 << 20  # entries that are read at a time
PIECE = 128 << 10  # entries; the passes over one piece stay in the cache


def pieces(count: int, row: int = 1) -> Iterator[slice]:
    step = max(PIECE // row, 1) * row
    return (slice(at, at + step) for at in range(0, count, step))


class Windows:
    """The windows of tensors of one shape. Each is whole rows of the last axis, or else a part of one such row."""

    def __init__(self, *sources: Source) -> None:
        self.shape = shape = sources[0].shape
        axes = next(axes for axes in range(1, 65) if math.prod(shape[axes:]) <= WINDOW)
        self._sources = [source.merged(axes) for source in sources]
        self._rows = self._sources[0].rows
        self._width = self._sources[0].width
        self._step = WINDOW // max(self._width, 1)
        self.access = Access(threads.usable_cores()) if self._rows * self._width > PIECE else PLAIN

    def __len__(self) -> int:
        return -(-self._rows // self._step) if self._width else 0

    def first(self, number: int) -> int:
        return number * self._step * self._width

    def read(self, number: int) -> list[Array]:
        """One window of each source, as a flat array."""
        start = number * self._step
        stop = min((number + 1) * self._step, self._rows)
        return [source.read(start, stop, self.access).reshape(-1) for source in self._sources]

    def map(self, function: Callable[..., T], arrays: list[Array]) -> list[T]:
        """`function` of each piece of a window's arrays, in order. Threads share the pieces."""
        parts = list(pieces(len(arrays[0])))
        results = dict[int, T]()

        def work(number: int) -> None:
            with np.errstate(all="ignore"):
                results[number] = function(*(widened(array[parts[number]]) for array in arrays))

        threads.each(range(len(parts)), work, self.access.threads)
        return [results[number] for number in range(len(parts))]
