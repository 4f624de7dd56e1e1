"""The gradient of a table: `sums[slot] += weight * x[i]` for each (slot, weight) of each row i."""

import mmap

import numpy as np

from opcli.host import Array
from opcli.kernels.jit import kernel
from opcli.kernels.launch import LEAST_TASK, Threads
from opcli.kernels.simd import LANES, cast, fma, load, store

RUN = 64  # additions in the table's own type before they are folded into float64
SAMPLE = 4096  # entries from which the owners' shares are estimated
AHEAD = 4  # rows
STEP = 1 << 28  # products between two looks at Ctrl-C


@kernel
def _add(
    start: int,
    stop: int,
    bounds: Array,
    slots: Array,
    weights: Array,
    x: Array,
    sums: Array,
    spill: Array,
    tally: Array,
) -> None:
    rows, width = x.shape
    for owner in range(start, stop):
        low, high = bounds[owner], bounds[owner + 1]
        for i in range(rows):
            for j in range(slots.shape[1]):
                slot = slots[i, j]
                if slot < low or slot >= high:
                    continue
                weight, additions = weights[i, j], int(tally[slot, 1])
                tally[slot, 0] += weight
                tally[slot, 1] += 1
                if additions % RUN:
                    for c in range(0, width, LANES):
                        store(sums, slot, c, fma(weight, load(x, i, c), load(sums, slot, c)))
                    continue
                for c in range(0, width, LANES):
                    if additions:
                        store(spill, slot, c, load(spill, slot, c) + cast(load(sums, slot, c), spill))
                    store(sums, slot, c, load(x, i, c) * weight)


class RowSums:
    """Each row of the table has one owning thread, which adds in the order of the batch.

    So the bits depend neither on the threads nor on the blocks, and no addition needs an atomic.
    """

    def __init__(self, cpu: Threads, rows: int, width: int, dtype: np.dtype) -> None:
        self.cpu = cpu
        self.sums = np.zeros((rows, width), dtype)
        self.tally = np.zeros((rows, 2))  # the sum of the weights, and their count
        # Only the few busy rows are ever touched, and NumPy would back each with a 2 MB page.
        pages = mmap.mmap(-1, 8 * rows * width + 1, mmap.MAP_PRIVATE)
        self.spill = np.ndarray((rows, width), np.float64, pages)

    def _owners(self, slots: Array) -> Array:
        """Ranges of table rows with about equal work. A row that is seldom met costs a cache miss besides."""
        owners = min(self.cpu.count, slots.size * self.sums[:1].nbytes // LEAST_TASK)
        inner: Array = np.empty(0, np.int64)
        if owners > 1:
            sample = slots[:: max(slots.size // SAMPLE, 1)]
            met, times = np.unique(sample[sample >= 0], return_counts=True)
            work = np.cumsum(times + (times == 1))
            inner = met[np.searchsorted(work, work[-1] * np.arange(1, owners) / owners)] if len(met) else inner
        return np.concatenate([[0], inner, [len(self.sums)]])

    def add(self, slots: Array, weights: Array, x: Array) -> None:
        """`slots` [N, L] holds rows of the table, or −1; `weights` is [N, L] and `x` [N, D]."""
        step = max(STEP * self.cpu.count // max(slots.shape[1] * x.shape[1], 1), 1)
        for at in range(0, len(x), step):
            part = slice(at, at + step)
            bounds = self._owners(slots[part])
            args = bounds, slots[part], weights[part], x[part], self.sums, self.spill, self.tally
            self.cpu.run_between(_add, range(len(bounds)), *args)

    def finish(self) -> tuple[Array, Array]:
        """The table's gradient, and its bias's."""
        busy = np.flatnonzero(self.tally[:, 1] > RUN)
        self.sums[busy] += self.spill[busy]
        return self.sums, self.tally[:, :1].astype(self.sums.dtype)
