"""How the CPU's pooling kernels go through their work.

One launch pools the short sequences. Its items are the block's rows and sequences together, so equal ranges are equal
work however the lengths vary. Another launch, whose results have `owners`, goes over the slots for pieces.
"""

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import prefetch_strip, prefetch_vector, present
from opcli.ops.sequence_pool.rows import Cut, Pooled, Rows, claim, source

UNCACHED = 32 << 20  # bytes of a table that no cache holds much of
# The most rows of a table that are on their way at a time, and their most bytes, well within the first-level cache:
FROM_CACHE = 32, 8 << 10
FROM_MEMORY = 128, 16 << 10
AHEAD = 4096  # bytes
FEW_LANES = 48  # up to here, reading a row of padding costs less than a wrong guess of the branch that skips it


def _first_sequence(cut: Cut, item: int) -> int:
    """The first sequence that begins at or after an item. Even with bad offsets, it goes from 0 up to their number."""
    low = 0
    high = len(cut.offsets) - 1
    while low < high:
        middle = (low + high) >> 1
        if min(max(cut.offsets[middle] - cut.first, 0), cut.rows) + middle < item:
            low = middle + 1
        else:
            high = middle
    return low


def results_of(start: int, stop: int, cut: Cut, out: Pooled) -> tuple[int, int]:
    """The rows of `out` that a range of items writes. A sequence that crosses the block's edge is left to the slots."""
    if present(out.owners):
        return start, stop
    count = len(out.values)
    first = max(_first_sequence(cut, start), 1 if cut.offsets[0] < cut.first else 0)
    last = min(_first_sequence(cut, stop), count - 1 if cut.offsets[count] > cut.first + cut.rows else count)
    return first, last


def rows_of(i: int, cut: Cut, out: Pooled) -> tuple[int, int]:
    """The rows of the block that go into row i of `out`. If they are more than `cut.longest`, the slots take them."""
    if present(out.owners):
        s, begin, end = claim(cut, i, out.owners)
        return begin, end if s >= 0 else begin
    return cut.offsets[i] - cut.first, cut.offsets[i + 1] - cut.first


def lie_outside(begin: int, end: int, cut: Cut) -> bool:
    """With `misses_rows`, the check of the offsets. A branch costs less than clamping them would."""
    return bool(np.uint64(end) > np.uint64(cut.rows) or np.uint64(begin) > np.uint64(end))


def rows_ahead(rows: Rows, end: int) -> int:
    """How many rows ahead to prefetch, up to the row `end`."""
    x = rows.values
    strip = LANES * x.itemsize
    if not present(rows.ids):
        return max(AHEAD // strip, 3)
    most_rows, most_bytes = FROM_MEMORY if len(x) * x.shape[1] * x.itemsize > UNCACHED else FROM_CACHE
    return min(most_bytes // (strip + 64), most_rows, len(rows.ids) - end)


def fetch(rows: Rows, r: int, ahead: int, c: int) -> None:
    """Start to fetch a strip of a later row."""
    x = rows.values
    row = r + ahead
    if present(rows.ids):
        if present(rows.is_far):
            prefetch_strip(x, source(rows, row) if present(rows.lookup.held) else rows.ids[row], c)
    elif LANES == 16:  # the rows follow one another, and each has at most a vector
        prefetch_vector(x, r, AHEAD // x.itemsize)
    elif present(rows.mask) and LANES > FEW_LANES:
        prefetch_vector(x, row if rows.mask[min(row, len(x) - 1)] else r, c)
    else:
        prefetch_vector(x, row, c)
