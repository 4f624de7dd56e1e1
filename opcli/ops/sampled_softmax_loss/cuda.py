"""sampled-softmax-loss on the GPU.

The sampled rows of W are gathered once, after NT rows of zeros. So one product gives a tile of logits [rows, NT+S],
whose first columns are then filled in from the labels' own rows.
"""

from typing import Any

import numpy as np
from numba import cuda

from opcli.host import Array
from opcli.kernels import HUGE
from opcli.kernels.gpu import SIMULATED, first_cell, kernel, locate, next_cell, refuse, team_for, team_sum, tol
from opcli.kernels.gpu.launch import Streams
from opcli.kernels.gpu.matmul import matmul
from opcli.kernels.gpu.row_sums import RowSums, combine_rows
from opcli.kernels.gpu.sampler import expected_counts, is_label
from opcli.kernels.gpu.softmax import softmax_gradient, softmax_loss
from opcli.ops.job import Block, Pass
from opcli.ops.sampled_softmax_loss import listed_slots
from opcli.ops.sampling import drawn

TILE, MOST_ROWS = 256 << 20, 5 if SIMULATED else 4096  # bytes of logits, and rows, for one product
BAND = 64  # rows whose bias gradient one thread adds up


@kernel
def gather(w: Array, slots: Array, sampled: Array) -> None:
    true, cell = len(sampled) - len(slots), first_cell(w.shape[1])
    while cell[0] < len(sampled):
        sampled[cell[0], cell[1]] = w[slots[cell[0] - true], cell[1]] if cell[0] >= true else w.dtype.type(0)
        cell = next_cell(cell, w.shape[1])


@kernel
def complete_negatives(
    bias: Array, labels: Array, classes: Array, slots: Array, log_q: Array, remove_hits: bool, z: Array
) -> None:
    real, true, cell = z.dtype.type, labels.shape[1], first_cell(len(classes))
    while cell[0] < len(z):
        i, j = cell[0], cell[1]
        value = z[i, true + j] + (bias[slots[j], 0] if len(bias) else real(0)) - log_q[j]
        z[i, true + j] = tol(value - real(HUGE) if remove_hits and is_label(classes[j], labels, i) else value, real)
        cell = next_cell(cell, len(classes))


@kernel
def complete_labels(
    x: Array,
    w: Array,
    bias: Array,
    labels: Array,
    log_q: Array,
    classes: int,
    held: Array,
    team: int,
    slots: Array,
    columns: Array,
    z: Array,
    fault: Array,
) -> None:
    """A team for each row. `slots` gets the labels' rows in the W that is held, and `columns` 0..NT−1."""
    real, lane = x.dtype.type, cuda.threadIdx.x & (team - 1)
    for i in range(cuda.grid(1) // team, len(x), cuda.gridsize(1) // team):
        for t in range(labels.shape[1]):
            slot, value = locate(labels[i, t], held) if 0 <= labels[i, t] < classes else -1, real(0)
            if slot < 0:
                refuse(fault, i)
            else:
                for c in range(lane, x.shape[1], team):
                    value += x[i, c] * w[slot, c]
                value = team_sum(value, team) + (bias[slot, 0] if len(bias) else real(0))
            if lane == 0:
                slots[i, t], columns[i, t], z[i, t] = slot, t, tol(value - log_q[i, t], real)


@kernel
def add_bias_gradient(dz: Array, slots: Array, sums: Array) -> None:
    true, cell = dz.shape[1] - len(slots), first_cell(len(slots))
    while cell[0] * BAND < len(dz):
        total = dz.dtype.type(0)
        for i in range(cell[0] * BAND, min((cell[0] + 1) * BAND, len(dz))):
            total += dz[i, true + cell[1]]
        cuda.atomic.add(sums, (slots[cell[1]], sums.shape[1] - 1), np.float64(total))
        cell = next_cell(cell, len(slots))


@kernel
def add_listed(listed: Array, slots: Array, sums: Array) -> None:
    true, cell = len(listed) - len(slots), first_cell(listed.shape[1])
    while cell[0] < len(slots):
        cuda.atomic.add(sums, (slots[cell[0]], cell[1]), listed[true + cell[0], cell[1]])
        cell = next_cell(cell, listed.shape[1])


class InTiles(Pass[Streams]):
    sampled: Any = None

    def prepare(self) -> None:
        job, gpu = self.job, self.on
        self.classes, self.held = gpu.keep(drawn(job).classes), gpu.keep(job.table_rows)
        self.listed_slots = gpu.keep(listed_slots(job))
        self.log_q = expected_counts(gpu, "list", drawn(job), self.classes, job.dtype)[1]

    def __call__(self, block: Block) -> None:
        job, gpu = self.job, self.on
        if self.sampled is None:
            self.sampled = gpu.empty((job["NT+S"], job["D"]), job.dtype)
            gpu.run(gather, self.sampled.size, block["W"], self.listed_slots, self.sampled)
        bias, team = block.tensors.get("Bias", gpu.nothing(job.dtype)), team_for(job["D"])
        step = min(max(TILE // (job["NT+S"] * job.dtype.itemsize), 1), MOST_ROWS)
        for start in range(0, len(block.rows), step):
            rows = slice(start, min(start + step, len(block.rows)))
            x, labels = block["X"][rows], block["Labels"][rows]
            z = gpu.scratch("z", (len(x), job["NT+S"]), job.dtype)
            slots, columns = (gpu.scratch(name, tuple(labels.shape), np.int64) for name in ("slots", "columns"))
            matmul(gpu, x, self.sampled, z, flip_b=True)
            listed = self.classes, self.listed_slots, self.log_q, job.attrs["remove_accidental_hits"]
            gpu.run(complete_negatives, len(x) * len(self.classes), bias, labels, *listed, z)
            log_q = expected_counts(gpu, "labels", drawn(job), labels, job.dtype)[1]
            args = x, block["W"], bias, labels, log_q, job["K"], self.held, team, slots, columns, z, gpu.fault
            gpu.run(complete_labels, len(x) * team, *args)
            self.on_tile(block, rows, z, slots, columns)

    def on_tile(self, block: Block, rows: slice, z: Any, slots: Any, columns: Any) -> None:
        raise NotImplementedError


class Forward(InTiles):
    def on_tile(self, block: Block, rows: slice, z: Any, slots: Any, columns: Any) -> None:
        softmax_loss(self.on, z, columns, block["Loss"][rows])


class Gradient(InTiles):
    def prepare(self) -> None:
        super().prepare()
        self.sums = RowSums(self.on, self.job.rows_held("K"), self.job["D"], self.job.dtype)
        self.listed = self.on.zeros((self.job["NT+S"], self.job["D"]), np.float64)

    def on_tile(self, block: Block, rows: slice, z: Any, slots: Any, columns: Any) -> None:
        gpu, x, dx = self.on, block["X"][rows], block["X@GRAD"][rows]
        softmax_gradient(gpu, z, columns, block["Loss@GRAD"][rows], z)
        matmul(gpu, z, self.sampled, dx)
        gpu.run(combine_rows, dx.size, slots, z, block["W"], True, dx)
        matmul(gpu, z, x, self.listed, flip_a=True, onto=True)
        gpu.run(add_bias_gradient, -(-len(x) // BAND) * len(self.classes), z, self.listed_slots, self.sums.sums)
        self.sums.add(slots, z, x)

    def finish(self) -> dict[str, Any]:
        if self.sampled is not None:
            self.on.run(add_listed, self.listed.size, self.listed, self.listed_slots, self.sums.sums)
        return dict(zip(("W@GRAD", "Bias@GRAD"), self.sums.finish(), strict=True))
