"""sampled-softmax-loss on the CPU.

The sampled rows of W are gathered once, after NT rows of zeros. So one product gives a tile of logits [rows, NT+S],
whose first columns are then filled in from the labels' own rows. Tiles follow from the shapes alone, and each
product runs on one thread, so the bits do not depend on the threads.
"""

from collections.abc import Iterator

import numpy as np

from opcli.host import Array, buffers, threads
from opcli.kernels import HUGE, Fault, blas
from opcli.kernels.functions import tol
from opcli.kernels.jit import kernel
from opcli.kernels.launch import Threads
from opcli.kernels.row_sums import RowSums
from opcli.kernels.sampler import expected_counts, is_label
from opcli.kernels.simd import LANES, cast, fma, load, store, total, where
from opcli.kernels.softmax import softmax_gradient, softmax_loss
from opcli.ops.job import Block, Pass, nothing
from opcli.ops.sampled_softmax_loss import listed_slots
from opcli.ops.sampling import drawn

TILE, MOST_ROWS = 8 << 20, 2048  # bytes of logits, and rows, for one product
GROUP = 16  # tiles that are held at once
COLUMNS = 512  # for one product of the sampled rows' gradient


@kernel
def complete(
    start: int,
    stop: int,
    x: Array,
    w: Array,
    bias: Array,
    labels: Array,
    slots: Array,
    label_log_q: Array,
    classes: Array,
    shift: Array,
    penalty: float,
    z: Array,
) -> None:
    """From products to SampledLogits. `classes` and `shift`, which is Bias − log Q, are [1, NT+S]."""
    true = labels.shape[1]
    for i in range(start, stop):
        for t in range(true):
            sums = cast(0, x)
            for c in range(0, x.shape[1], LANES):
                sums = fma(load(x, i, c), load(w, slots[i, t], c), sums)
            value = total(sums) + (bias[slots[i, t], 0] if len(bias) else 0) - label_log_q[i, t]
            z[i, t] = HUGE if value == np.inf else -HUGE if value == -np.inf else value
        for j in range(true, z.shape[1], LANES):
            logits = load(z, i, j) + load(shift, 0, j)
            store(z, i, j, tol(where(is_label(load(classes, 0, j), labels, i), logits - penalty, logits)))


@kernel
def add_label_rows(start: int, stop: int, w: Array, slots: Array, dz: Array, dx: Array) -> None:
    """The labels' part of X@GRAD."""
    for i in range(start, stop):
        for t in range(slots.shape[1]):
            for c in range(0, dx.shape[1], LANES):
                store(dx, i, c, fma(dz[i, t], load(w, slots[i, t], c), load(dx, i, c)))


class InTiles(Pass[Threads]):
    sampled: Array | None = None

    def prepare(self) -> None:
        job = self.job
        self.tile = min(max(TILE // (job["NT+S"] * job.dtype.itemsize), 8), MOST_ROWS)
        self.columns = np.tile(np.arange(job["NT"]), (self.tile, 1))
        self.columns.flags.writeable = False

    def _gather(self, block: Block) -> None:
        job, true, slots = self.job, self.job["NT"], listed_slots(self.job)
        self.sampled = np.zeros((job["NT+S"], job["D"]), job.dtype)
        block["W"].take(slots, 0, self.sampled[true:], "clip")
        self.classes = np.append(np.zeros(true, np.int64), drawn(job).classes)[None]
        self.classes.flags.writeable = False
        self.shift = -expected_counts(self.on, drawn(job), self.classes, job.dtype)[1]
        self.shift[0, true:] += block["Bias"][slots, 0] if "Bias" in job else 0

    def __call__(self, block: Block) -> None:
        job, labels = self.job, block["Labels"]
        if labels.min() < 0 or labels.max() >= job["K"]:
            raise Fault(0)
        if self.sampled is None:
            self._gather(block)
        self.slots = np.array(labels) if job.table_rows is None else np.searchsorted(job.table_rows, labels)
        self.label_log_q = expected_counts(self.on, drawn(job), labels, job.dtype)[1]
        with self.on.clock.phase("compile"):
            self.on_tile(block, slice(0, 0), np.empty((0, job["NT+S"]), job.dtype))
        with blas.single_threaded():
            self.compute(block)

    def tiles(self, start: int, stop: int) -> list[slice]:
        return [slice(at, min(at + self.tile, stop)) for at in range(start, stop, self.tile)]

    def logits(self, block: Block, rows: slice, z: Array) -> None:
        job, x = self.job, block["X"][rows]
        assert self.sampled is not None
        with np.errstate(all="ignore"):
            np.matmul(x, self.sampled.T, out=z)
        tables = block["W"], block.tensors.get("Bias", nothing(job.dtype))
        labels = block["Labels"][rows], self.slots[rows], self.label_log_q[rows]
        complete(
            0, len(x), x, *tables, *labels, self.classes, self.shift, HUGE * job.attrs["remove_accidental_hits"], z
        )

    def on_tile(self, block: Block, rows: slice, z: Array) -> None:
        raise NotImplementedError

    def compute(self, block: Block) -> None:
        raise NotImplementedError


class Forward(InTiles):
    def on_tile(self, block: Block, rows: slice, z: Array) -> None:
        self.logits(block, rows, z)
        softmax_loss(0, len(z), z, self.columns, block["Loss"][rows])

    def compute(self, block: Block) -> None:
        def worker(mine: Iterator[slice]) -> None:
            z = buffers.empty((min(self.tile, len(block.rows)), self.job["NT+S"]), self.job.dtype)
            for rows in mine:
                self.on_tile(block, rows, z[: rows.stop - rows.start])

        threads.share(self.tiles(0, len(block.rows)), worker, min(self.on.count, GROUP))


class Gradient(InTiles):
    def prepare(self) -> None:
        super().prepare()
        job = self.job
        self.sums = RowSums(self.on, job.rows_held("K"), job["D"], job.dtype)
        self.listed = np.zeros((job["NT+S"], job["D"] + 1))  # the sampled rows' gradient, then their bias's

    def on_tile(self, block: Block, rows: slice, z: Array) -> None:
        self.logits(block, rows, z)
        dx, at_labels = block["X@GRAD"][rows], np.empty(self.job["NT"], z.dtype)
        softmax_gradient(0, len(z), z, self.columns, block["Loss@GRAD"][rows], at_labels, z)
        assert self.sampled is not None
        with np.errstate(all="ignore"):
            np.matmul(z, self.sampled, out=dx)
        add_label_rows(0, len(z), block["W"], self.slots[rows], z, dx)

    def _on_group(self, block: Block, start: int, dz: Array) -> None:
        def by_rows(rows: slice) -> None:
            self.on_tile(block, rows, dz[rows.start - start : rows.stop - start])

        def by_columns(first: int) -> None:
            with np.errstate(all="ignore"):
                self.listed[first : first + COLUMNS] += dz[:, first : first + COLUMNS].T @ x

        x = np.hstack([block["X"][start : start + len(dz)], np.ones((len(dz), 1), dz.dtype)])
        threads.each(self.tiles(start, start + len(dz)), by_rows, self.on.count)
        threads.each(range(self.job["NT"], self.job["NT+S"], COLUMNS), by_columns, self.on.count)

    def compute(self, block: Block) -> None:
        job, count = self.job, len(block.rows)
        dz = buffers.empty((min(GROUP * self.tile, count), job["NT+S"]), job.dtype)
        label_dz = np.empty(self.slots.shape, job.dtype)
        for start in range(0, count, len(dz)):
            self._on_group(block, start, dz[: count - start])
            label_dz[start : start + len(dz)] = dz[: count - start, : job["NT"]]
        self.sums.add(self.slots, label_dz, block["X"], self.slots[:, 0] >> max(job["K"].bit_length() - 31, 0))

    def finish(self) -> dict[str, Array]:
        if self.sampled is not None:
            self.sums.add_rows(listed_slots(self.job), self.listed[self.job["NT"] :])
        return dict(zip(("W@GRAD", "Bias@GRAD"), self.sums.finish(), strict=True))
