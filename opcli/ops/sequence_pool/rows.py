"""How pooling finds its rows and cuts its work, on both devices and for both operators that pool.

A short sequence is one item of work. A long one, or one that crosses the edge of the block, is pooled in pieces
that are then merged in order. The block's rows fall into tiles, and as a long sequence is longer than a tile, at
most two of them meet one: the one that holds its first row, and the one that holds its last. So each tile has two
slots for pieces, and the cut needs no list that the host would have to make from the offsets.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels.primitives import Matrix, present, rank
from opcli.kernels.scalars import last_at_most
from opcli.kernels.tables import RowIndex, locate

LEFT_OUT, BAD = -1, -2
NO_PADDING = -(2**63)
COUNT, FIRST, LAST = 0, 1, 2  # the columns of a census


class Rows(NamedTuple):
    values: Matrix
    """The block's rows, or the table that `ids` look theirs up in."""
    mask: Matrix
    ids: Matrix = None
    weights: Matrix = None
    padding: int = NO_PADDING
    lookup: RowIndex = RowIndex(0)
    is_far: bool | None = None
    """True if the table is too large for a core's own cache, and else None. So it is known at compile time."""


class Cut(NamedTuple):
    offsets: Matrix
    first: int
    """The number of the block's first row."""
    rows: int
    census: Matrix
    """None if every row counts."""
    tile: int
    longest: int
    """The rows of the longest sequence that is not cut into pieces."""
    slots: int
    """Items below this are slots for pieces, and the others are the sequences."""
    is_whole: bool = False
    """The block has all the job's rows and sequences."""


class Pooled(NamedTuple):
    """Results for sequences or for pieces."""

    values: Matrix
    chosen: Matrix = None
    """The rows that the maxima came from, if they are wanted."""
    owners: Matrix = None
    """For pieces: each slot's sequence, or −1."""


class Rule(NamedTuple):
    roots: int
    """The power of √length that divides a sum, or −1 for MAX."""
    pad: float
    nan_wins: bool | None
    """True, or None if a NaN counts only in a sequence's first row. So it is known at compile time."""


def source(rows: Rows, r: int) -> int:
    """The row of `rows.values` for row r of the block; or LEFT_OUT, or BAD."""
    if present(rows.mask) and rows.mask[r] == 0:
        return LEFT_OUT
    if not present(rows.ids):
        return r
    wanted = rows.ids[r]
    if wanted == rows.padding:
        return LEFT_OUT
    return locate(wanted, rows.lookup) if np.uint64(wanted) < np.uint64(rows.lookup.height) else BAD


def bounds(cut: Cut, s: int) -> tuple[int, int]:
    """A sequence's rows in the block. Any offsets give rows inside it: a GPU runs this while they are checked."""
    begin = min(max(cut.offsets[s] - cut.first, 0), cut.rows)
    return begin, min(max(cut.offsets[s + 1] - cut.first, begin), cut.rows)


def misses_rows(cut: Cut) -> bool:
    """Whether the block is the whole job, and its offsets do not begin and end with its rows."""
    return cut.is_whole and (cut.offsets[0] != 0 or cut.offsets[len(cut.offsets) - 1] != cut.rows)


def has_bad_offsets(item: int, cut: Cut) -> bool:
    """Whether the item is a sequence whose offsets fall. The first also answers for `misses_rows`."""
    s = item - cut.slots
    return s >= 0 and (cut.offsets[s + 1] < cut.offsets[s] or (s == 0 and misses_rows(cut)))


def is_in_pieces(cut: Cut, s: int) -> bool:
    begin = cut.offsets[s] - cut.first
    end = cut.offsets[s + 1] - cut.first
    return end - begin > cut.longest or begin < 0 or end > cut.rows


def span(cut: Cut, item: int) -> tuple[int, int, int]:
    """The item's sequence, or −1 if it has no work; and its rows in the block."""
    if item >= cut.slots:
        begin, end = bounds(cut, item - cut.slots)
        return -1 if is_in_pieces(cut, item - cut.slots) else item - cut.slots, begin, end
    top = (item >> 1) * cut.tile
    bottom = min(top + cut.tile, cut.rows)
    s = last_at_most(cut.offsets, len(cut.offsets) - 1, cut.first + (bottom - 1 if item & 1 else top))
    begin, end = bounds(cut, s)
    is_wanted = is_in_pieces(cut, s) and (begin > top or item & 1 == 0)
    return s if is_wanted else -1, max(begin, top), min(end, bottom)


def claim(cut: Cut, item: int, owners: Matrix) -> tuple[int, int, int]:
    """As `span`, and note a slot's sequence for the merge."""
    found = span(cut, item)
    if item < cut.slots and rank() == 0:
        owners[item] = found[0]
    return found


def length(cut: Cut, s: int) -> int:
    """The rows that count, in the whole sequence."""
    return cut.census[s, COUNT] if present(cut.census) else cut.offsets[s + 1] - cut.offsets[s]


def end_row(cut: Cut, s: int, last: bool) -> int:
    """The number of the first or last row that counts, or −1 if none does."""
    if present(cut.census):
        return cut.census[s, LAST if last else FIRST]
    return -1 if length(cut, s) == 0 else cut.offsets[s + 1] - 1 if last else cut.offsets[s]


def divisor(count: Any, roots: int, one: Any) -> Any:
    """√count to the power `roots`. `count` is a float like `one`."""
    return one if roots == 0 else count if roots == 2 else math.sqrt(count)
