"""A table's gradient on the GPU.

Every row of a batch may pick the same row of the table, a tree's root, and plain atomics on it would queue up. So
the picks are grouped by slot, with a counting sort, and a team adds a run of them in registers. A slot with one run
has one owner. The runs of a busier one meet in float64, so that its sum does not drift.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.gpu.rows_in_use import find_rows
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    atomic_add,
    cast,
    exchange,
    fma,
    lane,
    load,
    matching,
    popcount,
    present,
    rank,
    store,
    team,
    type_of,
)
from opcli.kernels.scalars import team_prefix
from opcli.kernels.tables import FoundRows, Picks

RUN = 32  # picks
LOW = 0xFFFFFFFF
START, FIRST_RUN, SPILL = 0, 1, 2


class Groups(NamedTuple):
    counts: Matrix
    """The picks of each slot."""
    ranks: Matrix
    """Each pick's number among those of its slot."""
    places: Matrix
    """For each slot that is picked: its START among the sorted picks, its FIRST_RUN, and its row of the SPILL."""
    used: Matrix
    """The picks times 2^32 plus the runs; and the slots with several runs."""
    runs: Matrix
    """(slot, start) of each run."""
    busy: Matrix
    """The slot of each row of the spill."""
    rows: Matrix
    weights: Matrix
    """The sorted picks."""


class Table(NamedTuple):
    sums: Matrix
    bias: Matrix
    spill: Matrix
    """In float64, the sums of the slots with several runs. The last column is the bias's."""


def count_picks(item: int, slots: Matrix, groups: Groups) -> None:
    """A warp has as many rows. Of its threads with the same slot, only the first adds to the count."""
    i = item * team() + rank()
    for j in range(slots.shape[1]):
        slot = slots[i, j] if i < len(slots) else -1
        peers = matching(slot)
        before = popcount(peers & ((1 << rank()) - 1))
        first = atomic_add(groups.counts, slot, 0, popcount(peers)) if slot >= 0 and before == 0 else np.int32(0)
        first = exchange(first, popcount((peers & -peers) - 1))
        if slot >= 0:
            groups.ranks[i * slots.shape[1] + j] = first + before


def reserve(item: int, slots: Matrix, groups: Groups) -> None:
    """Each slot's first pick claims room for all of them. The groups need no order, so only a warp scans."""
    pick = item * team() + rank()
    slot = slots[pick] if pick < len(slots) else -1
    count = groups.counts[slot] if slot >= 0 and groups.ranks[pick] == 0 else 0
    below, in_all = team_prefix(count << 32 | (count + RUN - 1) // RUN)
    base = atomic_add(groups.used, 0, 0, in_all) if rank() == 0 and in_all else 0
    start = exchange(base, 0) + below
    if count:
        groups.places[slot, START] = start >> 32
        groups.places[slot, FIRST_RUN] = start & LOW
    if count > RUN:
        groups.places[slot, SPILL] = row = atomic_add(groups.used, 1, 0, 1)
        groups.busy[row] = slot


def sort_picks(pick: int, picks: Picks, groups: Groups) -> None:
    i = np.int64(np.uint32(pick) // np.uint32(picks.slots.shape[1]))
    j = pick - i * picks.slots.shape[1]
    slot = picks.slots[i, j]
    if slot >= 0:
        number = groups.ranks[pick]
        place = groups.places[slot, START] + number
        groups.rows[place] = picks.sources[i] if present(picks.sources) else i
        groups.weights[place] = picks.weights[i, j]
        if number % RUN == 0:
            run = groups.places[slot, FIRST_RUN] + number // RUN
            groups.runs[run, 0] = slot
            groups.runs[run, 1] = place


def add_run(run: int, x: Matrix, groups: Groups, table: Table) -> None:
    if run >= groups.used[0] & LOW:
        return
    slot = groups.runs[run, 0]
    begin = groups.runs[run, 1]
    width = x.shape[1]
    end = min(begin + RUN, groups.places[slot, START] + groups.counts[slot])
    is_busy = groups.counts[slot] > RUN
    for c in range(rank() * LANES, width, team() * LANES):
        total = cast(0, table.sums) if is_busy else load(table.sums, slot, c)
        for k in range(begin, end):
            total = fma(groups.weights[k], load(x, groups.rows[k], c), total)
        if is_busy:
            for k in range(LANES):
                atomic_add(table.spill, groups.places[slot, SPILL], c + k, lane(total, k))
        else:
            store(table.sums, slot, c, total)
    if rank() == 0:
        weight = type_of(table.sums)(0)
        for k in range(begin, end):
            weight += groups.weights[k]
        if is_busy:
            atomic_add(table.spill, groups.places[slot, SPILL], width, weight)
        else:
            table.bias[slot, 0] += weight


def fold_spill(row: int, groups: Groups, table: Table) -> None:
    for c in range(rank(), table.spill.shape[1] if row < groups.used[1] else 0, team()):
        if c < table.sums.shape[1]:
            table.sums[groups.busy[row], c] += table.spill[row, c]
        else:
            table.bias[groups.busy[row], 0] += table.spill[row, c]


class GroupedRowSums:
    def __init__(self, gpu: Launcher, rows: int, width: int, dtype: Any) -> None:
        self.gpu = gpu
        self.sums = gpu.zeros((rows, width), dtype)
        self.bias = gpu.zeros((rows, 1), dtype)

    def add(self, picks: Picks, keys: Any = None) -> None:
        step = max(2**30 // max(picks.slots.shape[1], 1), 1)  # so that int32 counts them
        for at in range(0, len(picks.slots) if picks.slots.size else 0, step):
            slots, weights, x, sources = picks
            rows = slice(at, at + step)
            self._add(Picks(slots[rows], weights[rows], *((x[rows], None) if sources is None else (x, sources[rows]))))

    def _add(self, picks: Picks) -> None:
        gpu = self.gpu
        count = picks.slots.size
        height, width = self.sums.shape
        warp = gpu.team_for(32)
        busy = min(count // (RUN + 1), height)
        runs = min(count, height + count // RUN)
        groups = Groups(
            gpu.zeros((height,), np.int32),
            gpu.empty((count,), np.int32),
            gpu.empty((height, 3), np.int32),
            gpu.zeros((2,), np.int64),
            gpu.empty((runs, 2), np.int64),
            gpu.empty((busy,), np.int64),
            gpu.empty((count,), np.int64),
            gpu.empty((count,), self.sums.dtype),
        )
        table = Table(self.sums, self.bias, gpu.zeros((busy, width + 1), np.float64))
        gpu.run(count_picks, -(-len(picks.slots) // warp), 0, picks.slots, groups, team=warp)
        gpu.run(reserve, -(-count // warp), 0, picks.slots.reshape(count), groups, team=warp)
        gpu.run(sort_picks, count, 0, picks, groups)
        gpu.run_rows(add_run, runs, (picks.x, self.sums), picks.x, groups, table)
        gpu.run(fold_spill, busy, 0, groups, table, team=gpu.team_for(width))

    def finish(self) -> tuple[Any, Any]:
        return self.sums, self.bias


class FoundRowSums:
    """The sums of the rows in use alone, for a job of one block. Its picks name rows of the whole table."""

    def __init__(self, gpu: Launcher, height: int, width: int, dtype: Any, further: Sequence[Any]) -> None:
        """The rows in `further` count as used too. They are turned into slots in place, as those of the picks are."""
        self._further = further
        self._gpu = gpu
        self._height = height
        self._rows = gpu.empty((0,), np.int64)
        self._sums = GroupedRowSums(gpu, 0, width, dtype)

    def add(self, picks: Picks, keys: Any = None) -> None:
        self._rows = find_rows(self._gpu, self._height, [picks.slots, *self._further])
        self._sums = GroupedRowSums(self._gpu, len(self._rows), self._sums.sums.shape[1], self._sums.sums.dtype)
        self._sums.add(picks)

    def finish(self) -> tuple[Any, Any]:
        return FoundRows(self._rows, self._sums.sums), FoundRows(self._rows, self._sums.bias)
