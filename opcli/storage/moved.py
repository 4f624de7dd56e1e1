"""Tensors whose classes do not lie on the last axis. A job reads and writes them as if they did."""

import math

import numpy as np

from opcli.host import Array, Shape, buffers, from_end, to_end
from opcli.kernels.axes import moved_from_end, moved_to_end
from opcli.kernels.launch import Launcher, Threads
from opcli.storage.sink import Sink
from opcli.storage.source import PLAIN, WINDOW, Access, Source, View, boxes


def _in_full(index: tuple[slice, ...], shape: Shape) -> tuple[slice, ...]:
    return *index, *(slice(0, size) for size in shape[len(index) :])


def _extent(index: tuple[slice, ...]) -> Shape:
    return tuple(part.stop - part.start for part in index)


class Moved(View):
    """Another source, with one of its axes moved to the end."""

    def __init__(self, inner: Source, axis: int) -> None:
        super().__init__(inner, to_end(inner.shape, axis), inner.dtype)
        self.axis = axis
        self.is_direct = False

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.box((slice(start, stop),), access)

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        is_whole_rows = self.axis > 0 and len(index) <= self.axis
        stored = self.inner.box(index, access) if is_whole_rows else self._gathered(index, access)
        return moved_to_end(Threads(access.threads), np.asarray(stored), self.axis)

    def _gathered(self, index: tuple[slice, ...], access: Access) -> Array:
        """The box in the stored order. Its pieces lie far apart, so only a window of the classes is read at a time."""
        axis = self.axis
        box = list(from_end(_in_full(index, self.shape), axis))
        stored = buffers.empty(_extent(tuple(box)), self.dtype)
        classes = box[axis]
        step = max(WINDOW // max(math.prod(self.inner.shape[axis + 1 :]) * self.dtype.itemsize, 1), 1)
        for start in range(classes.start, classes.stop if stored.size else 0, step):
            box[axis] = slice(start, min(start + step, classes.stop))
            window = self.inner.box(tuple(box), access._replace(scattered=True))
            stored.swapaxes(0, axis)[start - classes.start :][:step] = window.swapaxes(0, axis)
        return stored


def as_stored(source: Source) -> Source:
    return source.inner if isinstance(source, Moved) else source


def write_moved(launcher: Launcher, sink: Sink, name: str, axis: int, start: int, rows: Array) -> None:
    """Write rows that have their classes last into a result that has them on `axis`, and a row for each entry."""
    shape = sink.layouts[name].shape
    classes = shape[axis]
    length = math.prod(shape[axis + 1 :])
    outline = math.prod(shape[:axis]), length
    for box in boxes(outline, start, start + len(rows)):
        outer, inner = box = _in_full(box, outline)
        count = math.prod(_extent(box))
        stored = moved_from_end(launcher, rows[:count].reshape(*_extent(box), classes), 1)
        first = outer.start * classes * length + inner.start
        for number, run in enumerate([stored] if stored.shape[2] == length else stored[0]):
            sink.write_copy(name, first + number * length, run.reshape(-1, 1))
        rows = rows[count:]
