"""A tensor that is a view of a buffer, with any strides."""

import math
from collections.abc import Sequence

import numpy as np

from opcli.errors import Damaged
from opcli.host import Array, DType, Shape, buffers
from opcli.storage.raw import Bytes, Fortran, Raw, is_transposed
from opcli.storage.source import PLAIN, WINDOW, Access, Source, reading


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The entries of the buffer from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the entries lie in C order, without gaps."""
    steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return 0 in shape or all(
        size == 1 or stride == step for size, stride, step in zip(shape, strides, steps, strict=True)
    )


class Strided(Source):
    is_direct = False
    storage = "strided"

    def __init__(self, label: str, shape: Shape, buffer: Raw, strides: Shape) -> None:
        super().__init__(label, shape, buffer.dtype)
        self.gap = buffer.gap
        self._buffer = buffer
        self._strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.box((slice(start, stop),), access)

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        shape = (*(part.stop - part.start for part in index), *self.shape[len(index) :])
        result = buffers.empty(shape, self.dtype)
        if result.size:
            self._fill(result, sum(part.start * stride for part, stride in zip(index, self._strides, strict=False)))
        return result

    def _fill(self, result: Array, first: int) -> None:
        """Halve the box until it spans no more than a window of the buffer, so that little is mapped at a time."""
        size = self.dtype.itemsize
        reach = _reach(result.shape, self._strides)
        if reach * size > WINDOW:
            axis = max(range(result.ndim), key=lambda at: self._strides[at] if result.shape[at] > 1 else -1)
            low, high = np.array_split(result, 2, axis)
            self._fill(low, first)
            self._fill(high, first + low.shape[axis] * self._strides[axis])
            return
        window = self._buffer.entries(first, reach, Access(scattered=reach > 2 * result.size))
        with reading(self.label):
            result[...] = np.ndarray(result.shape, self.dtype, window, 0, [step * size for step in self._strides])

    def unwritten(self) -> int:
        return max(self.nbytes - self._buffer.nbytes, 0)

    def verify(self) -> None:
        super().verify()
        self._buffer.verify()


def view_of(label: str, data: Bytes, dtype: DType, first: int, shape: Shape, strides: Shape) -> Source:
    """`first` and `strides` count entries."""
    reach = _reach(shape, strides)
    if (reach and (first + reach) * dtype.itemsize > data.size) or math.prod(filter(None, shape)) >= 2**60:
        raise Damaged(
            f"{label} is damaged: the shape {list(shape)} with the strides {list(strides)}, from entry {first}, "
            f"does not lie inside its storage of {data.size // dtype.itemsize:,} entries"
        )
    offset = first * dtype.itemsize if reach else 0
    if _is_dense(shape, strides):
        return Raw(label, shape, dtype, data, offset)
    if is_transposed(shape, _is_dense(shape[::-1], strides[::-1])):
        return Fortran(Raw(label, shape[::-1], dtype, data, offset))
    return Strided(label, shape, Raw(label, [reach], dtype, data, offset), strides)
