"""Products with the rows of a table that `slots` [N, L] picks, where −1 picks none.

Every row of a batch may pick the same row of the table, a tree's root, and plain atomics on its gradient would
queue up. So the picks are first grouped by slot, with a counting sort, and a thread adds a run of them in a
register. The table is summed in float64 on purpose: it takes an addition for every run of every block.
"""

from typing import Any

import numpy as np
from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import SIMULATED, first_cell, kernel, next_cell
from opcli.kernels.gpu.launch import Streams, flat

RUN = 5 if SIMULATED else 64


@kernel
def combine_rows(slots: Array, weights: Array, table: Array, onto: bool, out: Array) -> None:
    """out[i] = Σ weights[i, j] · table[slots[i, j]], added `onto` what is there if asked."""
    cell = first_cell(out.shape[1])
    while cell[0] < len(out):
        i, c = cell[0], cell[1]
        total = out[i, c] if onto else out.dtype.type(0)
        for j in range(slots.shape[1]):
            if slots[i, j] >= 0:
                total += weights[i, j] * table[slots[i, j], c]
        out[i, c] = total
        cell = next_cell(cell, out.shape[1])


@kernel
def rank(slots: Array, counts: Array, ranks: Array) -> None:
    for pick in range(cuda.grid(1), len(slots), cuda.gridsize(1)):
        if slots[pick] >= 0:
            ranks[pick] = cuda.atomic.add(counts, slots[pick], 1)


@kernel
def reserve(slots: Array, ranks: Array, counts: Array, starts: Array, used: Array) -> None:
    """Each slot's first pick claims room for all of them. The groups need no order, so there is no scan."""
    for pick in range(cuda.grid(1), len(slots), cuda.gridsize(1)):
        if slots[pick] >= 0 and ranks[pick] == 0:
            starts[slots[pick]] = cuda.atomic.add(used, 0, counts[slots[pick]])
            counts[slots[pick]] = 0


@kernel
def group(slots: Array, weights: Array, ranks: Array, starts: Array, picks: Array, picked_weights: Array) -> None:
    """`picks` gets the (slot, row) of each pick."""
    cell = first_cell(slots.shape[1])
    while cell[0] < len(slots):
        i, j = cell[0], cell[1]
        if slots[i, j] >= 0:
            place = starts[slots[i, j]] + ranks[i * slots.shape[1] + j]
            picks[place, 0], picks[place, 1], picked_weights[place] = slots[i, j], i, weights[i, j]
        cell = next_cell(cell, slots.shape[1])


@kernel
def add_runs(picks: Array, weights: Array, used: Array, x: Array, sums: Array) -> None:
    """The last column of `sums` is the bias's, for which x counts as 1."""
    real, cell = x.dtype.type, first_cell(sums.shape[1])
    while cell[0] * RUN < used[0]:
        begin, c = cell[0] * RUN, cell[1]
        slot, total = picks[begin, 0], real(0)
        for k in range(begin, min(begin + RUN, used[0])):
            if picks[k, 0] != slot:
                cuda.atomic.add(sums, (slot, c), np.float64(total))
                slot, total = picks[k, 0], real(0)
            total += weights[k] * x[picks[k, 1], c] if c < x.shape[1] else weights[k]
        cuda.atomic.add(sums, (slot, c), np.float64(total))
        cell = next_cell(cell, sums.shape[1])


@kernel
def split(sums: Array, table: Array, bias: Array) -> None:
    cell = first_cell(sums.shape[1])
    while cell[0] < len(sums):
        if cell[1] < table.shape[1]:
            table[cell[0], cell[1]] = sums[cell[0], cell[1]]
        else:
            bias[cell[0], 0] = sums[cell[0], cell[1]]
        cell = next_cell(cell, sums.shape[1])


class RowSums:
    """The gradient of a table and of its bias: `sums[slots[i, j]] += weights[i, j] · x[i]`."""

    def __init__(self, gpu: Streams, rows: int, width: int, dtype: Any) -> None:
        self.gpu, self.dtype = gpu, dtype
        self.sums, self.counts = gpu.zeros((rows, width + 1), np.float64), gpu.zeros((rows,), np.int64)
        self.starts, self.used = gpu.empty((rows,), np.int64), gpu.empty((1,), np.int64)

    def add(self, slots: Any, weights: Any, x: Any) -> None:
        """`weights` may have further columns."""
        gpu, count = self.gpu, slots.size
        ranks, picks = gpu.scratch("ranks", (count,), np.int64), gpu.scratch("picks", (count, 2), np.int64)
        picked_weights = gpu.scratch("picked weights", (count,), self.dtype)
        gpu.fill(self.used, 0)
        gpu.run(rank, count, flat(slots), self.counts, ranks)
        gpu.run(reserve, count, flat(slots), ranks, self.counts, self.starts, self.used)
        gpu.run(group, count, slots, weights, ranks, self.starts, picks, picked_weights)
        gpu.run(add_runs, -(-count // RUN) * self.sums.shape[1], picks, picked_weights, self.used, x, self.sums)

    def finish(self) -> tuple[Any, Any]:
        rows, columns = self.sums.shape
        table, bias = self.gpu.empty((rows, columns - 1), self.dtype), self.gpu.empty((rows, 1), self.dtype)
        self.gpu.run(split, self.sums.size, self.sums, table, bias)
        return table, bias
