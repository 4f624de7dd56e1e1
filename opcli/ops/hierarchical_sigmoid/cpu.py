"""hierarchical-sigmoid on the CPU, a tile of rows at a time: first their paths, then the products, then the formulas.

The formulas go through all the steps of a tile as one row, so short paths fill the vectors too.
"""

from typing import Any, NamedTuple

import numpy as np

from opcli.host import Array
from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    any_of,
    cast,
    count_of,
    fma,
    hidden,
    load,
    load_whole,
    positions,
    prefetch,
    prefetch_vector,
    present,
    store_first,
    store_over,
    store_whole,
    where,
)
from opcli.kernels.signature import Kernel, scratch
from opcli.kernels.tiles import add_up_rows, four_products
from opcli.ops.hierarchical_sigmoid import tree as custom_tree
from opcli.ops.hierarchical_sigmoid.paths import (
    ENDED,
    LN2,
    PADDING,
    AlongPaths,
    Model,
    Paths,
    Slopes,
    Tree,
    disagrees,
    slope,
    softplus_and_loss,
    write_path,
)
from opcli.ops.job import Block
from opcli.ops.plan import Plan

TILE = 32  # rows
ROWS_AHEAD = 2
CACHED = 1 << 20  # bytes of W that are taken to be in the cache


class Tile(NamedTuple):
    paths: Paths
    nodes: Matrix
    """The slots, with 0 for each step that there is not."""
    z: Matrix
    """[TILE, L], as the paths."""
    lengths: Matrix
    sums: Matrix
    far_steps: int
    """The steps, from the leaf on, whose rows of W are prefetched."""


def _write_paths(top: int, bottom: int, tree: Tree, tile: Tile) -> int:
    """Returns the first bad row, or −1."""
    slots, bits = tile.paths
    is_plain = not (present(tree.table) or present(tree.lookup.held))
    for i in range(top, bottom):
        label = tree.targets.labels[i] if is_plain else -1
        length = 0
        if is_plain and 0 <= label < tree.classes and label != tree.targets.ignored:
            for j in range(0, slots.shape[1], LANES):
                steps = cast(positions(slots), np.int64) + j
                position = cast(label + tree.classes, slots) >> where(steps < 63, steps, 63)
                store_whole(slots, i - top, j, where(position > 1, (position >> 1) - 1, ENDED))
                store_whole(bits, i - top, j, position & 1)
                length += count_of(position > 1)
        elif write_path(i, tree, tile.paths, top):
            return i
        else:
            while length < slots.shape[1] and slots[i - top, length] >= 0:
                length += 1
        tile.lengths[i - top] = length
    return -1


def _prefetch_nodes(w: Matrix, tile: Tile, k: int) -> None:
    for j in range(min(tile.far_steps, tile.lengths[k])):
        c = 0
        while c < w.shape[1]:
            prefetch(w, tile.nodes[k, j], c)
            c = hidden(c + 64 // w.itemsize)
        prefetch(w, tile.nodes[k, j], w.shape[1] - 1)


def _score(top: int, bottom: int, model: Model, tile: Tile, is_even: bool) -> None:
    """Unclipped z, four nodes for each pass over a row of X. If `is_even`, paths differ by a step at most."""
    x = model.x
    w = model.w
    bias = model.bias
    nodes = tile.nodes
    z = tile.z
    depth = nodes.shape[1]
    last = max(x.shape[1] - 1, 0) & -LANES
    end = (bottom - top) * depth
    for at in range(0, end, LANES):
        slots = load_whole(tile.paths.slots, 0, at)
        store_whole(nodes, 0, at, where(slots < 0, 0, slots))
    store_whole(nodes, 0, end, 0)
    for k in range(-ROWS_AHEAD, bottom - top):
        if tile.far_steps and k + ROWS_AHEAD < bottom - top:
            _prefetch_nodes(w, tile, k + ROWS_AHEAD)
        if k < 0 or tile.lengths[k] == 0:
            continue
        i = top + k
        c = 0
        while c <= last:
            prefetch_vector(x, i + 2 * ROWS_AHEAD, c)
            c = hidden(c + LANES)
        at = k * depth
        while at < k * depth + (depth if is_even else tile.lengths[k]):  # a fixed count spares a wrong guess
            n0, n1, n2, n3 = nodes[at], nodes[at + 1], nodes[at + 2], nodes[at + 3]
            z0, z1, z2, z3 = four_products(x, i, w, (n0, n1, n2, n3))
            if present(bias):
                z0, z1, z2, z3 = z0 + bias[n0], z1 + bias[n1], z2 + bias[n2], z3 + bias[n3]
            z[at], z[at + 1], z[at + 2], z[at + 3] = z0, z1, z2, z3
            at += 4


def forward(start: int, stop: int, model: Model, tree: Tree, out: Matrix, pre_out: Matrix, tile: Tile) -> int:
    """The tile's z turns into each step's loss."""
    slots, bits = tile.paths
    depth = slots.shape[1]
    unused = LN2 if model.compat else 0.0
    for top in range(start, stop, TILE):
        bottom = min(top + TILE, stop)
        bad = _write_paths(top, bottom, tree, tile)
        if bad >= 0:
            return bad
        _score(top, bottom, model, tile, not present(tree.table))
        end = (bottom - top) * depth
        for at in range(0, end, LANES):
            slot = load_whole(slots, 0, at)
            idle = where(slot == PADDING, 0, cast(unused, out))
            softplus, term = softplus_and_loss(
                where(slot >= 0, load_whole(tile.z, 0, at), 0), load_whole(bits, 0, at) == 1
            )
            store_whole(tile.z, 0, at, where(slot >= 0, term, idle))
            if present(pre_out):
                store_first(pre_out, 0, top * depth + at, where(slot >= 0, softplus, idle), end - at)
        add_up_rows(tile.z, bottom - top, tile.sums)
        for k in range(0, bottom - top, LANES):
            store_first(out, 0, top + k, load_whole(tile.sums, 0, k), bottom - top - k)
    return -1


def _combine(i: int, k: int, w: Matrix, tile: Tile, slopes: Slopes, stop: int) -> None:
    """dx[i] = Σ dz[i, j] · w[slots[k, j]], where k is the row's place in the tile."""
    slots = tile.paths.slots
    length = tile.lengths[k]
    dz = slopes.dz
    dx = slopes.dx
    width = dx.shape[1]
    c = 0
    while c + 4 * LANES <= width:
        s0 = s1 = s2 = s3 = cast(0, dz)
        for j in range(length):
            node = slots[k, j]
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
            s0 = fma(dz[i, j], load(w, slots[k, j], c), s0)
        store_over(dx, i, c, s0, stop)
        c += LANES


def gradient(start: int, stop: int, model: Model, tree: Tree, slopes: Slopes, paths: Paths, tile: Tile) -> int:
    """It writes `paths` for the table's gradient."""
    slots, bits = tile.paths
    for top in range(start, stop, TILE):
        bottom = min(top + TILE, stop)
        bad = _write_paths(top, bottom, tree, tile)
        if bad >= 0:
            return bad
        _score(top, bottom, model, tile, not present(tree.table))
        for i in range(top, bottom):
            for j in range(0, slots.shape[1], LANES):
                store_over(paths.slots, i, j, load_whole(slots, i - top, j), stop)
                store_over(paths.bits, i, j, load_whole(bits, i - top, j), stop)
            for j in range(0, tile.lengths[i - top], LANES):
                live = positions(slots) + j < tile.lengths[i - top]
                z = where(live, load_whole(tile.z, i - top, j), 0)
                stored = cast(load(slopes.stored, i, j), tile.z) if present(slopes.stored) else z
                if present(slopes.stored) and any_of(disagrees(z, stored, slopes) & live):
                    return i
                is_one = load_whole(bits, i - top, j) == 1
                store_over(slopes.dz, i, j, slope(z, stored, is_one, slopes, i, model.compat), stop)
        for i in range(top, bottom if present(slopes.dx) else top):
            _combine(i, i - top, model.w, tile, slopes, stop)
    return -1


def _launch(plan: Plan) -> tuple[int, Tile]:
    """The bytes that a row costs, and the scratch."""
    depth = plan["L"]
    table = plan.inputs["W"]
    # The default tree's upper levels are the first rows of W, and each level has as many as all above it.
    far_steps = (plan["R"] * table.width * table.dtype.itemsize // CACHED).bit_length()
    tile = Tile(
        paths=Paths(scratch(TILE, depth, np.int64), scratch(TILE, depth, np.int8)),
        nodes=scratch(TILE, depth, np.int64),
        z=scratch(TILE, depth, plan.dtype),
        lengths=scratch(1, TILE, np.int64),
        sums=scratch(1, TILE, plan.dtype),
        far_steps=depth if far_steps and custom_tree(plan.inputs) else far_steps,
    )
    return (2 if plan.grad else 1) * (depth + 2) * (plan["D"] * plan.dtype.itemsize + 64), tile


class InTiles(AlongPaths):
    launcher: Threads

    def run(self, kernel: Kernel, block: Block, *outputs: Any) -> None:
        tree, model = self.unpack(block)
        row_bytes, tile = self.plan.kept[_launch]
        self.launcher.run(kernel, len(block.rows), row_bytes, model, tree, *outputs, tile)


class Forward(InTiles):
    def __call__(self, block: Block) -> None:
        self.run(forward, block, block["Out"], block.get("PreOut"))


class Gradient(InTiles):
    def __call__(self, block: Block) -> None:
        slopes = self.room_for_slopes(block)
        paths = self.room_for_paths(block)
        self.run(gradient, block, slopes, paths)
        self.add(paths, slopes.dz, block["X"], leaf_order(paths.bits) if custom_tree(self.plan.inputs) else None)


def leaf_order(bits: Array) -> Array:
    """Each row's place among the leaves of a custom tree, from left to right. Neighbours share most of their path."""
    from_the_root = np.zeros((len(bits), 32), np.uint8)  # as trees are usually written; else this only costs time
    from_the_root[:, 1 : 1 + bits.shape[1]] = bits[:, :31]
    return np.packbits(from_the_root).view(">u4").astype(np.int64)
