"""The writing interface. Every shape is known before the first row is written."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opcli.host import INT64, Array, DType, Shape, buffers
from opcli.storage.atomic import Unfinished
from opcli.storage.frame import Frame
from opcli.storage.offsets import Sequences
from opcli.storage.source import runs_of
from opcli.storage.spelling import level_name, sparse_names

PAGE = 4096
SCATTER_GAP = 64 << 10  # bytes of zeros between two rows that are cheaper to write than to skip
LEAST_HOLE = 4  # pages; skipping fewer costs more in calls than it saves


TOTALS = CHECKSUM, COUNTED_ROWS = "opcli_checksum", "opcli_rows"
"""The attributes of an output that are known only at its end."""


def word_sum(values: Array) -> int:
    """The sum of the 32-bit words. It does not depend on the blocks, and a lost page, which reads as 0, lowers it."""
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
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Ragged(NamedTuple):
    """A result with a LoD, which may have no level."""

    values: Layout
    levels: Sequence[int]
    """The sequences of each level, outermost first."""


class RowSparse(NamedTuple):
    """A result that holds only some of its rows."""

    values: Layout


Result: TypeAlias = Ragged | RowSparse


def spelt_out(results: Mapping[str, Result]) -> dict[str, Layout]:
    """The plain tensors in which results are stored."""
    layouts = {name: result.values for name, result in results.items()}
    for name, result in results.items():
        if isinstance(result, Ragged):
            layouts |= {level_name(name, at): Layout((count + 1,), INT64) for at, count in enumerate(result.levels)}
        else:
            rows, height = sparse_names(name)
            layouts |= {rows: Layout((result.values.rows,), INT64), height: Layout((), INT64)}
    return layouts


class Contents(NamedTuple):
    """All that a writer knows before the first row."""

    layouts: Mapping[str, Layout]
    attributes: Mapping[str, Any]
    frame: Frame | None = None
    """For a table: how the results become its columns."""


class Sink:
    """Where results go. This base class keeps nothing."""

    on_device = False
    """Whether it takes arrays that are on the GPU."""

    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        self.layouts = layouts
        self.totals = dict.fromkeys(TOTALS, 0)

    def count(self, rows: Array) -> None:
        self.totals[CHECKSUM] = (self.totals[CHECKSUM] + word_sum(rows)) % 2**63

    def view(self, name: str, start: int, stop: int) -> Any:
        """The rows' final place, if a kernel can write there, in which case they need no `write`."""
        return None

    def write(self, name: str, start: int, rows: Array) -> None:
        """Take over a C-contiguous matrix."""

    def write_copy(self, name: str, start: int, rows: Array) -> None:
        """As `write`, for rows that the sink may not keep."""
        self.write(name, start, rows)

    def write_levels(self, name: str, levels: Sequence[Sequences]) -> None:
        for number, level in enumerate(levels):
            for start, offsets in level.windows() if level_name(name, number) in self.layouts else ():
                skipped = 1 if start else 0  # neighbouring windows share an offset
                self.write_copy(level_name(name, number), start + skipped, offsets[skipped:].reshape(-1, 1))

    def write_row_numbers(self, name: str, rows: Array, height: int) -> None:
        for part, values in zip(sparse_names(name), (rows, [height]), strict=True):
            self.write(part, 0, np.array(values, np.int64)[:, None])

    def scatter(self, name: str, rows: Array, values: Array) -> None:
        """Write `values` at these ascending rows of a result that is otherwise zeros."""
        for begin, end in runs_of(rows, self.layouts[name].row_bytes, SCATTER_GAP):
            first = int(rows[begin])
            dense = np.zeros((rows[end - 1] + 1 - first, values.shape[1]), values.dtype)
            dense[rows[begin:end] - first] = values[begin:end]
            self.write(name, first, dense)


def write_at(fd: int, offset: int, data: Any) -> None:
    view = memoryview(data)
    while len(view):
        written = os.pwrite(fd, view[: 64 << 20], offset)
        view = view[written:]
        offset += written


def read_at(fd: int, offset: int, shape: Shape, dtype: DType) -> Array:
    """A copy, with zeros where nothing was written."""
    values = buffers.empty(shape, dtype)
    rest = values.reshape(-1).view(np.uint8)
    while len(rest) and (count := os.preadv(fd, [rest.data], offset)):
        rest = rest[count:]
        offset += count
    rest[:] = 0
    return values


class RawSink(Sink):
    """Tensors at fixed offsets of a file that reads as zeros until it is written. Several processes may share it."""

    def __init__(self, layouts: Mapping[str, Layout], file: Unfinished, offsets: Mapping[str, int]) -> None:
        super().__init__(layouts)
        self.file = file
        self.offsets = offsets

    def write(self, name: str, start: int, rows: Array) -> None:
        layout = self.layouts[name]
        data = rows.reshape(-1).view(np.uint8)
        if len(data) == 0:
            return
        offset = self.offsets[name] + start * layout.row_bytes
        for begin, end in _filled(data, offset) if layout.zeroed else [(0, len(data))]:
            write_at(self.file.fd, offset + begin, data[begin:end])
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
    begins = lead + (used[holes + 1] - 1) * PAGE
    ends = lead + used[holes] * PAGE
    return list(zip([0, *begins.tolist()], [*ends.tolist(), len(data)], strict=True))
