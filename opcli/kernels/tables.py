"""The rows of a table: finding them when only some are held, gathering them, and summing their gradients."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from opcli.host import Array
from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, cast, load, present, rank, store, team
from opcli.kernels.targets import Targets, counts

EVERY_ROW = Targets(None, 0)


class RowIndex(NamedTuple):
    height: int
    """The height of the whole table."""
    held: Matrix = None
    """The rows that are held, ascending, or None if all are."""
    buckets: Matrix = None
    """Where the rows with each value of `row >> shift` begin in `held`."""
    shift: int = 0


def row_index(launcher: Launcher, held: Array | None, height: int) -> RowIndex:
    """There are a few buckets for each row that is held, so the index follows the rows in size."""
    if held is None:
        return RowIndex(height)
    shift = (height // (4 * len(held) + 1024)).bit_length()
    buckets = np.bincount((held >> shift) + 1, minlength=(height >> shift) + 2).cumsum()
    return RowIndex(height, launcher.put(held), launcher.put(buckets), shift)


def locate(row: int, index: RowIndex) -> int:
    """The slot of a row in [0, height): where it lies among those that are held, or −1."""
    if not present(index.held):
        return row
    low = index.buckets[row >> index.shift] + 0
    high = index.buckets[(row >> index.shift) + 1] + 0
    while high - low > 1:
        middle = (low + high) >> 1
        if index.held[middle] <= row:
            low = middle
        else:
            high = middle
    return low if low < high and (index.shift == 0 or index.held[low] == row) else -1


def gather_row(i: int, x: Matrix, rows: Matrix, targets: Targets, out: Matrix) -> None:
    row = rows[i] if present(rows) else i
    wanted = row >= 0 and counts(targets, row)
    for c in range(rank() * LANES, out.shape[1], team() * LANES):
        store(out, i, c, cast(load(x, row, c), out) if wanted else cast(0, out))


def gather(
    launcher: Launcher, x: Any, dtype: Any, rows: Any = None, targets: Targets = EVERY_ROW, out: Any = None
) -> Any:
    """`x[rows]`, or all of `x`, in `dtype`. A negative row, and one that does not count, gives zeros."""
    out = launcher.empty((len(x if rows is None else rows), x.shape[1]), dtype) if out is None else out
    launcher.run_rows(gather_row, len(out), (x, out), x, rows, targets, out)
    return out


class Picks(NamedTuple):
    """Terms of a table's gradient: `sums[slots[i, j]] += weights[i, j] · x[i]`, for the slots that are 0 or more."""

    slots: Matrix
    weights: Matrix
    """The weights, which may have more columns than `slots`."""
    x: Matrix
    sources: Matrix = None
    """If given, `x[sources[i]]` takes the place of `x[i]`."""


class FoundRows(NamedTuple):
    """A table's gradient in the rows that a pass has found to be in use, which ascend."""

    rows: Any
    values: Any


def place_row(k: int, rows: Matrix, values: Matrix, dense: Matrix) -> None:
    for c in range(rank() * LANES, values.shape[1], team() * LANES):
        store(dense, rows[k], c, load(values, k, c))


def as_dense(launcher: Launcher, found: FoundRows, height: int, dtype: Any) -> Any:
    dense = launcher.zeros((height, found.values.shape[1]), dtype)
    launcher.run_rows(place_row, len(found.rows), (found.values, dense), *found, dense)
    return dense


class RowSums(Protocol):
    """The gradient of a table and of its bias, for which x counts as 1. The sums do not drift."""

    def add(self, picks: Picks, keys: Any = None) -> None:
        """`keys`, in [0, 2^31), are a hint that rows with close keys have like slots. By default the first slot is."""

    def finish(self) -> tuple[Any, Any]: ...
