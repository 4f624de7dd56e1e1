"""The writing interface. Every shape is known before the first row is written."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opcli.host import Array, DType, Shape

PAGE = 4096
LEAST_HOLE = 4  # pages; skipping fewer costs more in calls than it saves


TOTALS = CHECKSUM, COUNTED_ROWS = "opcli_checksum", "opcli_rows"
"""The attributes of an output that are known only at its end."""


def word_sum(values: Array) -> int:
    """Of the 32-bit words. It does not depend on the blocks, and a part that is lost, and reads as 0, lowers it."""
    return int(values.reshape(-1).view(np.uint32).sum(dtype=np.uint64)) if values.nbytes % 4 == 0 else 0


class Layout(NamedTuple):
    shape: Shape
    dtype: DType
    zeroed: bool = False
    """Mostly zeros: what is not written is 0."""
    axes: int = 1
    """The leading axes that together count its rows."""

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self.axes])

    @property
    def width(self) -> int:
        return math.prod(self.shape[self.axes :])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Sink:
    """This one keeps nothing."""

    on_device = False
    """It takes arrays that are on the GPU."""

    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        self.layouts = layouts
        self.totals = dict.fromkeys(TOTALS, 0)

    def count(self, rows: Array) -> None:
        self.totals[CHECKSUM] = (self.totals[CHECKSUM] + word_sum(rows)) % 2**63

    def view(self, name: str, start: int, stop: int) -> Any:
        """The rows' final place, if a kernel can write there, in which case they need no `write`."""
        return None

    def write(self, name: str, start: int, rows: Array) -> None:
        """Take over a C-contiguous matrix. Each tensor's rows come in rising order."""

    def close(self) -> None:
        """Complete what was written."""

    def abandon(self) -> None:
        """Let go after a failure."""


def write_at(fd: int, offset: int, data: Any) -> None:
    view = memoryview(data)
    while len(view):
        written = os.pwrite(fd, view[: 64 << 20], offset)
        view, offset = view[written:], offset + written


class RawSink(Sink):
    """Tensors at fixed offsets of a file that reads as zeros until it is written."""

    def __init__(self, layouts: Mapping[str, Layout], fd: int, offsets: Mapping[str, int]) -> None:
        super().__init__(layouts)
        self._fd, self._offsets = fd, offsets

    def write(self, name: str, start: int, rows: Array) -> None:
        layout, data = self.layouts[name], rows.reshape(-1).view(np.uint8)
        if len(data) == 0:
            return
        offset = self._offsets[name] + start * layout.width * layout.dtype.itemsize
        for begin, end in _filled(data, offset) if layout.zeroed else [(0, len(data))]:
            write_at(self._fd, offset + begin, data[begin:end])
            self.count(data[begin:end])


def _filled(data: Array, offset: int) -> list[tuple[int, int]]:
    """The ranges of bytes that are left when the file's longer runs of zero pages are skipped."""
    lead = -offset % PAGE
    count = max(len(data) - lead, 0) // PAGE
    if count < 4 * LEAST_HOLE:
        return [(0, len(data))]
    pages = data[lead : lead + count * PAGE].view(np.uint64).reshape(count, -1)
    used = np.flatnonzero(np.concatenate([[1], pages.max(1) > 0, [1]]))  # the ragged ends count as used
    holes = np.flatnonzero(np.diff(used) > LEAST_HOLE)
    begins, ends = lead + (used[holes + 1] - 1) * PAGE, lead + used[holes] * PAGE
    return list(zip([0, *begins.tolist()], [*ends.tolist(), len(data)], strict=True))
