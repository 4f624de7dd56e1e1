"""hierarchical-sigmoid on the CPU. The paths of a block are written out first, so that W's rows can be prefetched."""

from typing import Any

import numpy as np

from opcli.host import Array
from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    any_of,
    cast,
    fma,
    load,
    load_whole,
    positions,
    prefetch_vector,
    present,
    store_over,
    store_whole,
    total,
    totals,
    where,
)
from opcli.ops.hierarchical_sigmoid.paths import (
    LN2,
    PADDING,
    AlongPaths,
    Model,
    Paths,
    Slopes,
    disagrees,
    slope,
    softplus_and_loss,
    write_path,
)
from opcli.ops.job import Block

TILE = 8  # rows whose dot products are taken before their softplus


def scores(start: int, stop: int, model: Model, slots: Matrix, z: Matrix, lengths: Matrix) -> None:
    """Unclipped z and the paths' lengths for a tile of rows, four nodes for each pass over a row of X."""
    x = model.x
    w = model.w
    bias = model.bias
    whole = x.shape[1] - x.shape[1] % LANES
    for i in range(start, stop):
        length = slots.shape[1]
        later = min(i + 2, len(x) - 1)
        while length and slots[i, length - 1] < 0:
            length -= 1
        lengths[i - start] = length
        for c in range(0, x.shape[1] if length else 0, LANES):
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
            if present(bias):
                z0, z1, z2, z3 = z0 + bias[n0, 0], z1 + bias[n1, 0], z2 + bias[n2, 0], z3 + bias[n3, 0]
            z[i - start, j], z[i - start, j + 1], z[i - start, j + 2], z[i - start, j + 3] = z0, z1, z2, z3


def forward(
    start: int, stop: int, model: Model, paths: Paths, out: Matrix, pre_out: Matrix, tile: Matrix, lengths: Matrix
) -> None:
    depth = paths.slots.shape[1]
    for top in range(start, stop, TILE):
        bottom = min(top + TILE, stop)
        scores(top, bottom, model, paths.slots, tile, lengths)
        for i in range(top, bottom):
            loss = cast(0, out)
            length = lengths[i - top]
            unused = LN2 if model.compat and depth and paths.slots[i, 0] != PADDING else 0.0
            for j in range(0, depth, LANES):
                live = positions(out) + j < length
                softplus, term = softplus_and_loss(
                    where(live, load_whole(tile, i - top, j), 0), load(paths.bits, i, j) == 1
                )
                if present(pre_out):
                    store_over(pre_out, i, j, where(live, softplus, unused), stop)
                loss += where(live, term, 0)
            out[i, 0] = total(loss) + unused * (depth - length)


def combine(i: int, length: int, w: Matrix, slots: Matrix, dz: Matrix, dx: Matrix, stop: int) -> None:
    """dx[i] = Σ dz[i, j] · w[slots[i, j]]"""
    width = dx.shape[1]
    c = 0
    while c + 4 * LANES <= width:
        s0 = s1 = s2 = s3 = cast(0, dz)
        for j in range(length):
            node = slots[i, j]
            weight = dz[i, j]
            s0 = fma(weight, load_whole(w, node, c), s0)
            s1 = fma(weight, load_whole(w, node, c + LANES), s1)
            s2 = fma(weight, load_whole(w, node, c + 2 * LANES), s2)
            s3 = fma(weight, load_whole(w, node, c + 3 * LANES), s3)
        store_whole(dx, i, c, s0)
        store_whole(dx, i, c + LANES, s1)
        store_whole(dx, i, c + 2 * LANES, s2)
        store_whole(dx, i, c + 3 * LANES, s3)
        c += 4 * LANES
    while c < width:
        s0 = cast(0, dz)
        for j in range(length):
            s0 = fma(dz[i, j], load(w, slots[i, j], c), s0)
        store_over(dx, i, c, s0, stop)
        c += LANES


def gradient(start: int, stop: int, model: Model, paths: Paths, slopes: Slopes, tile: Matrix, lengths: Matrix) -> int:
    for top in range(start, stop, TILE):
        bottom = min(top + TILE, stop)
        scores(top, bottom, model, paths.slots, tile, lengths)
        for i in range(top, bottom):
            for j in range(0, lengths[i - top], LANES):
                live = positions(tile) + j < lengths[i - top]
                z = where(live, load_whole(tile, i - top, j), 0)
                if present(slopes.stored) and any_of(disagrees(z, cast(load(slopes.stored, i, j), tile)) & live):
                    return i
                store_over(slopes.dz, i, j, slope(z, load(paths.bits, i, j) == 1, slopes.dy[i, 0], model.compat), stop)
        for i in range(top, bottom if present(slopes.dx) else top):
            combine(i, lengths[i - top], model.w, paths.slots, slopes.dz, slopes.dx, stop)
    return -1


class InTiles(AlongPaths):
    launcher: Threads

    def run(self, kernel: Any, block: Block, *outputs: Any) -> Paths:
        tree, paths, model = self.unpack(block)
        depth = self.plan["L"]
        self.launcher.run(write_path, len(block.rows), 24 * depth, tree, paths)
        scratch = ((TILE, depth + LANES), self.plan.dtype), ((TILE,), np.int64)
        row_bytes = (2 if self.plan.grad else 1) * depth * (self.plan["D"] * self.plan.dtype.itemsize + 64)
        self.launcher.run(kernel, len(block.rows), row_bytes, model, paths, *outputs, scratch=scratch)
        return paths


class Forward(InTiles):
    def __call__(self, block: Block) -> None:
        self.run(forward, block, block["Out"], block.get("PreOut"))


class Gradient(InTiles):
    def __call__(self, block: Block) -> None:
        dz = self.launcher.empty((len(block.rows), self.plan["L"]), self.plan.dtype)
        paths = self.run(gradient, block, Slopes(block.get("PreOut"), block["Out@GRAD"], dz, block.get("X@GRAD")))
        self.add(
            paths, dz, block["X"], leaf_order(paths.bits) if "PathCode" in block or "ClassPathCode" in block else None
        )


def leaf_order(bits: Array) -> Array:
    """Each row's place among the leaves of a custom tree, from left to right. Neighbours share most of their path."""
    from_the_root = np.zeros((len(bits), 32), np.uint8)  # as trees are usually written; else this only costs time
    from_the_root[:, 1 : 1 + bits.shape[1]] = bits[:, :31]
    return np.packbits(from_the_root).view(">u4").astype(np.int64)
