"""The gradient of a table: `sums[slot] += weight * x[i]` for each (slot, weight) of each row i."""

import numpy as np

from opcli.host import Array, buffers, distinct
from opcli.kernels.jit import kernel
from opcli.kernels.launch import LEAST_TASK, Threads
from opcli.kernels.simd import LANES, cast, fma, load, load_whole, prefetch_vector, store, store_whole

RUN = 64  # additions in the table's own type before they are folded into float64
SAMPLE = 4096  # entries from which the owners' shares are estimated
AHEAD = 6  # rows
PREFETCHED = 256  # entries at the start of a row; the hardware follows on from there
STEP = 1 << 28  # products between two looks at Ctrl-C


@kernel
def _add(
    start: int,
    stop: int,
    bounds: Array,
    order: Array,
    slots: Array,
    weights: Array,
    x: Array,
    sums: Array,
    spill: Array,
    tally: Array,
) -> None:
    """Over owners."""
    width = x.shape[1]
    whole = width - width % LANES
    for owner in range(start, stop):
        low, high = bounds[owner], bounds[owner + 1]
        for k in range(len(order)):
            i, later = order[k], order[min(k + AHEAD, len(order) - 1)]
            for j in range(0, slots.shape[1] + LANES - 1, LANES):
                prefetch_vector(slots, later, j)
                prefetch_vector(weights, later, j)
            for c in range(0, min(width + LANES - 1, PREFETCHED), LANES):
                prefetch_vector(x, later, c)
            for j in range(slots.shape[1]):
                slot = slots[i, j]
                if slot < low or slot >= high:
                    continue
                weight, additions = weights[i, j], int(tally[slot, 1])
                tally[slot, 0] += weight
                tally[slot, 1] += 1
                if additions & (RUN - 1) == 0:  # also at first, since a fresh page that is read first faults twice
                    for c in range(0, width, LANES):
                        if additions:
                            store(spill, slot, c, load(spill, slot, c) + cast(load(sums, slot, c), spill))
                        store(sums, slot, c, load(x, i, c) * weight)
                    continue
                for c in range(0, whole, LANES):
                    store_whole(sums, slot, c, fma(weight, load_whole(x, i, c), load_whole(sums, slot, c)))
                if whole < width:
                    store(sums, slot, whole, fma(weight, load(x, i, whole), load(sums, slot, whole)))


class RowSums:
    """Each row of the table has one owning thread, which adds in a fixed order.

    So the bits do not depend on the threads, and no addition needs an atomic.
    """

    def __init__(self, cpu: Threads, rows: int, width: int, dtype: np.dtype) -> None:
        self.cpu = cpu
        self.sums = buffers.zeros((rows, width), dtype)
        self.spill = buffers.zeros((rows, width), np.float64, seldom_touched=True)
        self.tally = buffers.zeros((rows, 2), np.float64)  # the sum of the weights, and their count

    def _owners(self, slots: Array, rows: Array) -> Array:
        """Ranges of table rows with about equal work. A row that is seldom met costs a cache miss besides."""
        owners = min(self.cpu.count, len(rows) * slots.shape[1] * (self.sums[:1].nbytes + 256) // LEAST_TASK)
        inner: Array = np.empty(0, np.int64)
        if owners > 1:
            sample = slots[rows[:: max(len(rows) * slots.shape[1] // SAMPLE, 1)]]
            met, times = np.unique(sample[sample >= 0], return_counts=True)
            work = np.cumsum(times + (times == 1))
            inner = met[np.searchsorted(work, work[-1] * np.arange(1, owners) / owners)] if len(met) else inner
        return np.concatenate([[0], inner, [len(self.sums)]])

    def add(self, slots: Array, weights: Array, x: Array, keys: Array) -> None:
        """`slots` [N, L] holds rows of the table, or −1; `weights` is [N, L] and `x` [N, D].

        Rows are taken in the order of their `keys` [N], in [0, 2^31). Rows with like slots should have close keys.
        """
        order = np.sort(keys << 32 | np.arange(len(keys))) & 0xFFFFFFFF
        step = max(STEP * self.cpu.count // max(slots.shape[1] * x.shape[1], 1), 1)
        for at in range(0, len(x), step):
            bounds = self._owners(slots, order[at : at + step])
            args = bounds, order[at : at + step], slots, weights, x, self.sums, self.spill, self.tally
            self.cpu.run_between(_add, range(len(bounds)), *args)

    def add_rows(self, slots: Array, rows: Array) -> None:
        """Add float64 `rows` [S, D + 1], whose last column is the bias's, at `slots` [S]."""
        if len(distinct(slots)) < len(slots):
            order = np.argsort(slots, kind="stable")
            slots, starts = np.unique(slots[order], return_index=True)
            rows = np.add.reduceat(rows[order], starts)
        self.sums[slots] += rows[:, :-1]
        self.tally[slots, 0] += rows[:, -1]

    def finish(self) -> tuple[Array, Array]:
        """The table's gradient, and its bias's."""
        busy = np.flatnonzero(self.tally[:, 1] > RUN)
        self.sums[busy] += self.spill[busy]
        return self.sums, self.tally[:, :1].astype(self.sums.dtype)
