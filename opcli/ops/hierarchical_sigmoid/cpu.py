"""hierarchical-sigmoid on the CPU.

Every kind of tree is first written out as `slots` [N, L], the rows of the W that is held (−1 past the
path's end), and `bits` [N, L]. That pass checks every index, so the arithmetic checks none.
"""

import math

import numpy as np

from opcli.host import Array, buffers
from opcli.kernels.functions import exp_nonpositive, log1p_unit
from opcli.kernels.jit import helper, kernel
from opcli.kernels.launch import Scratch, Threads
from opcli.kernels.row_index import locate, row_index
from opcli.kernels.row_sums import RowSums
from opcli.kernels.simd import (
    LANES,
    any_of,
    cast,
    fma,
    lanes,
    load,
    load_whole,
    prefetch_vector,
    store_over,
    store_whole,
    total,
    totals,
    where,
)
from opcli.ops.hierarchical_sigmoid import BY_CLASS, CLIP, DRIFT, tree
from opcli.ops.job import Block, Pass, nothing

LN2 = math.log(2)
TILE = 8  # rows whose dot products are taken before their softplus


@kernel
def default_paths(
    start: int,
    stop: int,
    label: Array,
    classes: int,
    held: Array,
    buckets: Array,
    shift: int,
    slots: Array,
    bits: Array,
) -> int:
    for i in range(start, stop):
        if label[i, 0] < 0 or label[i, 0] >= classes:
            return i
        code = cast(label[i, 0] + classes, slots) >> lanes()
        for j in range(0, slots.shape[1], LANES):
            store_over(slots, i, j, (code >> 1) - 1, stop)
            store_over(bits, i, j, code & 1, stop)
            code >>= LANES
        if len(buckets):
            for j in range(slots.shape[1]):
                if slots[i, j] >= 0:
                    slots[i, j] = locate(slots[i, j], held, buckets, shift)
    return -1


@kernel
def custom_paths(
    start: int,
    stop: int,
    label: Array,
    table: Array,
    code: Array,
    height: int,
    held: Array,
    buckets: Array,
    shift: int,
    slots: Array,
    bits: Array,
) -> int:
    """The tables have a row for each class if there are labels, and else one for each row."""
    for i in range(start, stop):
        path, ended = label[i, 0] if len(label) else i, False
        if path < 0 or path >= len(table):
            return i
        for j in range(slots.shape[1]):
            node, bit = table[path, j], code[path, j]
            if node < 0:
                slots[i, j], bits[i, j], ended = -1, 0, True
            elif ended or node >= height or bit < 0 or bit > 1:
                return i
            else:
                slots[i, j], bits[i, j] = locate(node, held, buckets, shift), bit
    return -1


@helper
def scores(start: int, stop: int, x: Array, w: Array, bias: Array, slots: Array, z: Array, lengths: Array) -> None:
    """Unclipped z and the paths' lengths for a tile of rows, four nodes for each pass over a row of X."""
    whole = x.shape[1] - x.shape[1] % LANES
    for i in range(start, stop):
        length, later = slots.shape[1], min(i + 2, len(x) - 1)
        while length and slots[i, length - 1] < 0:
            length -= 1
        lengths[i - start] = length
        for c in range(0, x.shape[1], LANES):
            prefetch_vector(x, i + 4, c)
        for j in range(0, length, 4):
            j1, j2, j3 = min(j + 1, length - 1), min(j + 2, length - 1), min(j + 3, length - 1)
            n0, n1, n2, n3 = slots[i, j], slots[i, j1], slots[i, j2], slots[i, j3]
            m0, m1, m2, m3 = slots[later, j], slots[later, j1], slots[later, j2], slots[later, j3]
            s0 = s1 = s2 = s3 = cast(0, x)
            for c in range(0, whole, LANES):
                prefetch_vector(w, m0, c)
                prefetch_vector(w, m1, c)
                prefetch_vector(w, m2, c)
                prefetch_vector(w, m3, c)
                features = load_whole(x, i, c)
                s0, s1 = fma(load_whole(w, n0, c), features, s0), fma(load_whole(w, n1, c), features, s1)
                s2, s3 = fma(load_whole(w, n2, c), features, s2), fma(load_whole(w, n3, c), features, s3)
            if whole < x.shape[1]:
                features = load(x, i, whole)
                s0, s1 = fma(load(w, n0, whole), features, s0), fma(load(w, n1, whole), features, s1)
                s2, s3 = fma(load(w, n2, whole), features, s2), fma(load(w, n3, whole), features, s3)
            z0, z1, z2, z3 = totals(s0, s1, s2, s3)
            if len(bias):
                z0, z1, z2, z3 = z0 + bias[n0, 0], z1 + bias[n1, 0], z2 + bias[n2, 0], z3 + bias[n3, 0]
            z[i - start, j], z[i - start, j + 1], z[i - start, j + 2], z[i - start, j + 3] = z0, z1, z2, z3


@kernel
def forward(
    start: int,
    stop: int,
    x: Array,
    w: Array,
    bias: Array,
    slots: Array,
    bits: Array,
    compat: bool,
    tile: Array,
    lengths: Array,
    out: Array,
    pre_out: Array,
) -> None:
    unused = cast(LN2 if compat else 0.0, x)
    for top in range(start, stop, TILE):
        bottom = min(top + TILE, stop)
        scores(top, bottom, x, w, bias, slots, tile, lengths)
        for i in range(top, bottom):
            loss = cast(0, x)
            for j in range(0, slots.shape[1], LANES):
                z, live = load(tile, i - top, j), lanes() + j < lengths[i - top]
                size = where(abs(z) > CLIP, CLIP, abs(z))
                # softplus(z) − bit·z is softplus(±z), and softplus(v) = max(v, 0) + log1p(exp(−|v|)).
                tail = log1p_unit(exp_nonpositive(-size))
                store_over(pre_out, i, j, where(live, where(z > 0, size + tail, tail), unused), stop)
                wrong_side = where(load(bits, i, j) == 1, -z, z) > 0
                loss += where(live, where(wrong_side, size + tail, tail), 0)
            out[i, 0] = total(loss) + compat * LN2 * (slots.shape[1] - lengths[i - top])


@kernel
def gradient(
    start: int,
    stop: int,
    x: Array,
    w: Array,
    bias: Array,
    slots: Array,
    bits: Array,
    compat: bool,
    tile: Array,
    lengths: Array,
    stored: Array,
    dy: Array,
    dz: Array,
    dx: Array,
) -> int:
    width = x.shape[1]
    for top in range(start, stop, TILE):
        bottom = min(top + TILE, stop)
        scores(top, bottom, x, w, bias, slots, tile, lengths)
        for i in range(top, bottom):
            for j in range(0, lengths[i - top], LANES):
                z = load(tile, i - top, j)
                cut, is_one = abs(z) > CLIP, load(bits, i, j) == 1
                size = where(cut, CLIP, abs(z))
                small = exp_nonpositive(-size)
                if len(stored):
                    fresh = where(z > 0, size, 0) + log1p_unit(small)
                    agrees = (abs(load(stored, i, j) - fresh) <= (1 + fresh) * DRIFT) | (z != z)
                    if any_of(~agrees & (lanes() + j < lengths[i - top])):
                        return i
                # sigmoid(z) − bit is ±sigmoid(±z), which does not cancel.
                slope = where(where(is_one, -z, z) > 0, 1, small) / (1 + small) * dy[i, 0]
                store_over(dz, i, j, where(cut & (not compat), 0, where(is_one, -slope, slope)), stop)
        for i in range(top, bottom):
            c = 0
            while c + 4 * LANES <= width:
                s0 = s1 = s2 = s3 = cast(0, x)
                for j in range(lengths[i - top]):
                    node, weight = slots[i, j], dz[i, j]
                    s0, s1 = fma(weight, load_whole(w, node, c), s0), fma(weight, load_whole(w, node, c + LANES), s1)
                    s2 = fma(weight, load_whole(w, node, c + 2 * LANES), s2)
                    s3 = fma(weight, load_whole(w, node, c + 3 * LANES), s3)
                store_whole(dx, i, c, s0)
                store_whole(dx, i, c + LANES, s1)
                store_whole(dx, i, c + 2 * LANES, s2)
                store_whole(dx, i, c + 3 * LANES, s3)
                c += 4 * LANES
            while c < width:
                s0 = cast(0, x)
                for j in range(lengths[i - top]):
                    s0 = fma(dz[i, j], load(w, slots[i, j], c), s0)
                store_over(dx, i, c, s0, stop)
                c += LANES
    return -1


class AlongPaths(Pass[Threads]):
    def prepare(self) -> None:
        self.index = row_index(self.job.table_rows, self.job["R"])
        self.row_bytes = self.job["L"] * (self.job["D"] * self.job.dtype.itemsize + 64)

    def paths(self, block: Block) -> tuple[Array, Array]:
        job, rows = self.job, len(block.rows)
        paths = buffers.empty((rows, job["L"]), np.int64), buffers.empty((rows, job["L"]), np.int8)
        if names := tree(job):
            label = block["Label"] if names == BY_CLASS else nothing(np.int64)
            tables = block[names[0]], block[names[1]], job["R"]
            self.on.run(custom_paths, rows, 32 * job["L"], label, *tables, *self.index, *paths)
        else:
            self.on.run(default_paths, rows, 16 * job["L"], block["Label"], job["C"], *self.index, *paths)
        return paths

    def common(self, block: Block, slots: Array, bits: Array) -> tuple[object, ...]:
        job = self.job
        scratch = Scratch((TILE, job["L"] + LANES), job.dtype), Scratch((TILE,), np.int64)
        bias = block.tensors.get("Bias", nothing(job.dtype))
        return block["X"], block["W"], bias, slots, bits, job.compat, *scratch


class Forward(AlongPaths):
    def __call__(self, block: Block) -> None:
        common = self.common(block, *self.paths(block))
        self.on.run(forward, len(block.rows), self.row_bytes, *common, block["Out"], block["PreOut"])


class Gradient(AlongPaths):
    def prepare(self) -> None:
        super().prepare()
        self.sums = RowSums(self.on, self.job.rows_held("R"), self.job["D"], self.job.dtype)

    def __call__(self, block: Block) -> None:
        slots, bits = self.paths(block)
        dz, stored = (buffers.empty(slots.shape, self.job.dtype), block.tensors.get("PreOut", nothing(self.job.dtype)))
        args = *self.common(block, slots, bits), stored, block["Out@GRAD"], dz, block["X@GRAD"]
        self.on.run(gradient, len(block.rows), 2 * self.row_bytes, *args)
        self.sums.add(slots, dz, block["X"], self.keys(slots, bits))

    def keys(self, slots: Array, bits: Array) -> Array:
        """Each row's place among the leaves, from left to right. Neighbours share most of their path."""
        if not tree(self.job):
            return slots[:, 0] >> max(self.job["R"].bit_length() - 31, 0)
        from_the_root = np.zeros((len(bits), 32), np.uint8)  # as trees are usually written; else this only costs time
        from_the_root[:, 1 : 1 + bits.shape[1]] = bits[:, :31]
        return np.packbits(from_the_root).view(">u4").astype(np.int64)

    def finish(self) -> dict[str, Array]:
        return dict(zip(("W@GRAD", "Bias@GRAD"), self.sums.finish(), strict=True))
