"""A table's gradient on the CPU."""

from typing import Any, NamedTuple

import numpy as np

from opcli.host import Array, buffers
from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    cast,
    fma,
    hidden,
    load,
    load_whole,
    prefetch,
    prefetch_vector,
    present,
    store,
    store_whole,
)
from opcli.kernels.tables import Picks

RUN = 64  # additions in the table's own type before they are folded into float64
SAMPLE = 4096  # entries from which the owners' shares are estimated
AHEAD = 24  # terms
PREFETCHED = 256  # entries at the start of a row; the hardware follows on from there
LEAST_OWNED = 4 << 20  # bytes that make it worth while to find one more owner a share
STEP = 1 << 28  # products between two looks at Ctrl-C


class Table(NamedTuple):
    sums: Matrix
    spill: Matrix
    """float64. Only the rows that are added to more than RUN times touch it."""
    tally: Matrix
    """For each row, the sum of its weights and their count."""


def _prefetch_ahead(k: int, order: Matrix, picks: Picks) -> None:
    columns = picks.slots.shape[1]
    ahead = max(AHEAD // columns, 6)
    later = order[min(k + 2 * ahead, len(order) - 1)]
    next_up = order[min(k + ahead, len(order) - 1)]
    j = 0
    while j < columns + min(columns, 8) - 1:
        prefetch(picks.slots, later, j)
        prefetch(picks.weights, later, j)
        j = hidden(j + 8)
    prefetch(picks.sources, later, 0)
    row = picks.sources[next_up] if present(picks.sources) else next_up
    c = 0
    while c < min(picks.x.shape[1] + LANES - 1, PREFETCHED):
        prefetch_vector(picks.x, row, c)
        c = hidden(c + LANES)


def _spill(table: Table, slot: int, is_first: bool) -> None:
    """The first time nothing is read, since a fresh page that is read before it is written faults twice."""
    for c in range(0, table.sums.shape[1], LANES):
        run = cast(load(table.sums, slot, c), table.spill)
        store(table.spill, slot, c, run if is_first else run + load(table.spill, slot, c))


def add_owned(start: int, stop: int, owners: Matrix, order: Matrix, picks: Picks, table: Table) -> None:
    """Over `owners`, each of which is a range of slots and the range of `order` in which they occur."""
    x = picks.x
    width = x.shape[1]
    sums = table.sums
    whole = width - width % LANES
    for owner in range(start, stop):
        low, high = owners[owner, 0], owners[owner, 1]
        for k in range(owners[owner, 2], owners[owner, 3]):
            _prefetch_ahead(k, order, picks)
            i = order[k]
            row = picks.sources[i] if present(picks.sources) else i
            for j in range(picks.slots.shape[1]):
                slot = picks.slots[i, j]
                if slot < low or slot >= high:
                    continue
                weight = picks.weights[i, j]
                additions = int(table.tally[slot, 1])
                table.tally[slot, 0] += weight
                table.tally[slot, 1] += 1
                if additions & (RUN - 1) == 0:
                    if additions:
                        _spill(table, slot, additions == RUN)
                    for c in range(0, width, LANES):
                        store(sums, slot, c, load(x, row, c) * weight)
                    continue
                for c in range(0, whole, LANES):
                    store_whole(sums, slot, c, fma(weight, load_whole(x, row, c), load_whole(sums, slot, c)))
                if whole < width:
                    store(sums, slot, whole, fma(weight, load(x, row, whole), load(sums, slot, whole)))


def make_key(i: int, values: Matrix, coarse: int, keys: Matrix) -> None:
    """The key by which row i of `values` sorts, with i in its low half."""
    keys[i] = (values[i, 0] >> coarse << 32) | i


def complete(slot: int, table: Table, is_zeroed: bool, bias: Matrix) -> None:
    sums = table.sums
    additions = table.tally[slot, 1]
    if additions:
        bias[slot] = table.tally[slot, 0]
    if additions > RUN:
        _spill(table, slot, False)
        for c in range(0, sums.shape[1], LANES):
            store(sums, slot, c, load(table.spill, slot, c))
    elif not (additions or is_zeroed):
        for c in range(0, sums.shape[1], LANES):
            store(sums, slot, c, 0)


class OwnedRowSums:
    """Each row of the table has one owning thread, which adds in a fixed order.

    So the bits do not depend on the threads, and no addition needs an atomic.
    """

    def __init__(self, cpu: Threads, rows: int, width: int, dtype: Any, is_narrowed: bool) -> None:
        """`is_narrowed` says that the rows are only those in use."""
        spill = buffers.zeros((rows, width), np.float64, seldom_touched=True)
        self.cpu = cpu
        self.is_zeroed = not is_narrowed and rows * width * np.dtype(dtype).itemsize > buffers.KEPT
        """Fresh zeros cost more than the sums do, so they are for large tables of which much may stay untouched."""
        sums = (buffers.zeros if self.is_zeroed else buffers.empty)((rows, width), dtype)
        self.table = Table(sums, spill, (buffers.zeros if self.is_zeroed else cpu.zeros)((rows, 2), np.float64))

    def _bytes(self, slots: Array, rows: Array) -> int:
        return len(rows) * slots.shape[1] * (self.table.sums[:1].nbytes + 256)

    def _bounds(self, slots: Array, rows: Array) -> Array:
        """Ranges of slots with about equal work. A slot that is seldom met costs a cache miss besides."""
        owners = self._bytes(slots, rows) // LEAST_OWNED
        inner: Array = np.empty(0, np.int64)
        if owners > 1 and (owners := min(owners, self.cpu.count)) > 1:
            sample = slots[rows[:: max(len(rows) * slots.shape[1] // SAMPLE, 1)]]
            met, times = np.unique(sample[sample >= 0], return_counts=True)
            work = np.cumsum(np.where(times == 1, 2, times))
            inner = met[np.searchsorted(work, work[-1] * np.arange(1, owners) / owners)] if len(met) else inner
        return np.concatenate([[0], inner, [len(self.table.sums)]])

    def add(self, picks: Picks, keys: Array | None = None) -> None:
        slots = picks.slots
        coarse = max(len(self.table.sums).bit_length() - 31, 0)
        if slots.size == 0:
            return
        by_slot = keys is None and slots.shape[1] == 1 and not coarse
        keyed = buffers.empty((len(slots),), np.int64)
        self.cpu.run(make_key, len(slots), 16, *((slots, coarse) if keys is None else (keys[:, None], 0)), keyed)
        keyed.sort()
        step = max(STEP // max(slots.shape[1] * picks.x.shape[1], 1), 1)
        for part in (keyed[at : at + step] for at in range(0, len(keyed), step)):
            order = part & 0xFFFFFFFF
            bounds = self._bounds(slots, order)
            owners = np.empty((len(bounds) - 1, 4), np.int64)
            owners[:, 0] = bounds[:-1]
            owners[:, 1] = bounds[1:]
            owners[:, 2:] = np.searchsorted(part, owners[:, :2] << 32) if by_slot else (0, len(order))
            self.cpu.run(
                add_owned, len(owners), self._bytes(slots, order) / len(owners), owners, order, picks, self.table
            )

    def finish(self) -> tuple[Array, Array]:
        sums = self.table.sums
        bias = buffers.zeros((len(sums), 1), sums.dtype)
        self.cpu.run(complete, len(sums), 32, self.table, self.is_zeroed, bias)
        return sums, bias
