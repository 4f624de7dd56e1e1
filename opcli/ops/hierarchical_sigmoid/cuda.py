"""hierarchical-sigmoid on the GPU.

A team of up to a warp shares a row. Each lane looks up one step of the path; the team takes the dot products
together, and each lane then finishes its own step.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import device, kernel, locate, refuse, shuffle, team_for, team_sum
from opcli.kernels.gpu.launch import Streams
from opcli.kernels.gpu.row_sums import RowSums, combine_rows
from opcli.ops.hierarchical_sigmoid import BY_ROW, CLIP, DRIFT, tree
from opcli.ops.job import Block, Pass

LN2 = math.log(2)


@device
def step(
    i: int, j: int, label: Array, table: Array, code: Array, sizes: Array, held: Array, fault: Array
) -> tuple[int, int]:
    """The row of the W that is held, or −1 past the path's end; and the bit. `sizes` is (C, R, L)."""
    classes, height, depth = sizes[0], sizes[1], sizes[2]
    path, node, bit = label[i, 0] if len(label) else i, -1, 0
    if len(label) and (path < 0 or path >= classes):
        refuse(fault, i)
    elif j < depth and len(table) == 0:
        node, bit = ((path + classes) >> (j + 1)) - 1, ((path + classes) >> j) & 1
    elif j < depth and table[path, j] >= 0:
        if table[path, j] >= height or code[path, j] < 0 or code[path, j] > 1 or (j > 0 and table[path, j - 1] < 0):
            refuse(fault, i)
        else:
            node, bit = table[path, j], code[path, j]
    return locate(node, held) if node >= 0 else -1, bit


@device
def score(i: int, slot: int, steps: int, x: Array, w: Array, bias: Array, team: int) -> Any:
    """Unclipped z for this lane's `slot`. The first `steps` lanes have one."""
    real, lane = x.dtype.type, cuda.threadIdx.x & (team - 1)
    z = real(0)
    for k in range(min(steps, team)):
        row, part = shuffle(slot, k, team), real(0)
        if row >= 0:
            for c in range(lane, x.shape[1], team):
                part += w[row, c] * x[i, c]
            part = team_sum(part, team)
        if k == lane:
            z = part
    return z + bias[slot, 0] if len(bias) and slot >= 0 else z


@device
def softplus(z: Any, real: Any) -> Any:
    """Of the clipped z."""
    size = real(CLIP) if abs(z) > real(CLIP) else abs(z)
    tail = real(math.log1p(real(math.exp(-size))))
    return size + tail if z > real(0) else tail


@kernel
def forward(
    x: Array,
    w: Array,
    bias: Array,
    label: Array,
    table: Array,
    code: Array,
    sizes: Array,
    held: Array,
    compat: bool,
    team: int,
    out: Array,
    pre_out: Array,
    fault: Array,
) -> None:
    real, lane, depth = x.dtype.type, cuda.threadIdx.x & (team - 1), pre_out.shape[1]
    unused = real(LN2) if compat else real(0)
    for i in range(cuda.grid(1) // team, len(x), cuda.gridsize(1) // team):
        loss = real(0)
        for first in range(0, max(depth, 1), team):
            slot, bit = step(i, first + lane, label, table, code, sizes, held, fault)
            z = score(i, slot, depth - first, x, w, bias, team)
            if first + lane < depth:
                pre_out[i, first + lane] = softplus(z, real) if slot >= 0 else unused
                loss += softplus(-z if bit else z, real) if slot >= 0 else unused
        loss = team_sum(loss, team)
        if lane == 0:
            out[i, 0] = loss


@kernel
def slopes(
    x: Array,
    w: Array,
    bias: Array,
    label: Array,
    table: Array,
    code: Array,
    sizes: Array,
    held: Array,
    compat: bool,
    team: int,
    stored: Array,
    dy: Array,
    slots: Array,
    dz: Array,
    fault: Array,
) -> None:
    real, lane, depth = x.dtype.type, cuda.threadIdx.x & (team - 1), dz.shape[1]
    for i in range(cuda.grid(1) // team, len(x), cuda.gridsize(1) // team):
        for first in range(0, max(depth, 1), team):
            j = first + lane
            slot, bit = step(i, j, label, table, code, sizes, held, fault)
            z = score(i, slot, depth - first, x, w, bias, team)
            if j >= depth:
                continue
            if len(stored) and slot >= 0 and not math.isnan(z):
                fresh = softplus(z, real)
                if not abs(stored[i, j] - fresh) <= (real(1) + fresh) * real(DRIFT):
                    refuse(fault, i)
            # sigmoid(z) − bit is ±sigmoid(±z), which does not cancel.
            cut = abs(z) > real(CLIP)
            small = real(math.exp(-real(CLIP) if cut else -abs(z)))
            slope = (real(1) if (-z if bit else z) > real(0) else small) / (real(1) + small) * dy[i, 0]
            slots[i, j], dz[i, j] = slot, real(0) if cut and not compat else -slope if bit else slope


class AlongPaths(Pass[Streams]):
    def prepare(self) -> None:
        job = self.job
        self.sizes = self.on.keep(np.array([0 if tree(job) == BY_ROW else job["C"], job["R"], job["L"]], np.int64))
        self.held, self.team = self.on.keep(job.table_rows), team_for(job["D"])

    def common(self, block: Block) -> tuple[object, ...]:
        job, absent = self.job, self.on.nothing(np.int64)
        paths = (block.tensors.get(name, absent) for name in ("Label", *(tree(job) or BY_ROW)))
        bias = block.tensors.get("Bias", self.on.nothing(job.dtype))
        return block["X"], block["W"], bias, *paths, self.sizes, self.held, job.compat, self.team


class Forward(AlongPaths):
    def __call__(self, block: Block) -> None:
        self.on.run(
            forward, len(block.rows) * self.team, *self.common(block), block["Out"], block["PreOut"], self.on.fault
        )


class Gradient(AlongPaths):
    def prepare(self) -> None:
        super().prepare()
        self.sums = RowSums(self.on, self.job.rows_held("R"), self.job["D"], self.job.dtype)

    def __call__(self, block: Block) -> None:
        job, gpu, shape = self.job, self.on, (len(block.rows), self.job["L"])
        slots, dz = gpu.scratch("slots", shape, np.int64), gpu.scratch("dz", shape, job.dtype)
        stored = block.tensors.get("PreOut", gpu.nothing(job.dtype))
        gpu.run(slopes, shape[0] * self.team, *self.common(block), stored, block["Out@GRAD"], slots, dz, gpu.fault)
        gpu.run(combine_rows, block["X@GRAD"].size, slots, dz, block["W"], False, block["X@GRAD"])
        self.sums.add(slots, dz, block["X"])

    def finish(self) -> dict[str, Any]:
        return dict(zip(("W@GRAD", "Bias@GRAD"), self.sums.finish(), strict=True))
