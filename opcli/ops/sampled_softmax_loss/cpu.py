"""sampled-softmax-loss on the CPU, where rows with one label and a short list of samples get a lane each.

The features of LANES rows are turned into columns. Each sample's logits are then one vector, so neither the product nor
the softmax adds across lanes, and a forward pass writes nothing but the loss.
"""

from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    as_row,
    cast,
    exp_nonpositive,
    fma,
    hidden,
    load,
    load_whole,
    log,
    log1p,
    positions,
    prefetch_vector,
    present,
    store_first,
    store_over,
    store_whole,
    turn_square,
    where,
)
from opcli.kernels.sampler import Law, expected_count
from opcli.kernels.scalars import tol_vector
from opcli.kernels.signature import scratch
from opcli.kernels.softmax import Slopes
from opcli.kernels.tables import locate
from opcli.kernels.targets import BAD, Targets, counted_labels
from opcli.kernels.tiles import add_up_rows, lane_maxima
from opcli.ops.job import Block
from opcli.ops.plan import Plan
from opcli.ops.sampled_softmax_loss import portable
from opcli.ops.sampled_softmax_loss.portable import ALIGNED, Model, Panel

MOST_SAMPLES = 1024  # whose exponentials are added up in the job's own type
MOST_BYTES = 1 << 20  # of the sampled rows, which each tile goes through. Beyond a core's cache, BLAS is quicker.


class Listed(NamedTuple):
    rows: Matrix
    """The sampled rows of W, after one of zeros for the label."""
    law: Law


class Tile(NamedTuple):
    rows: Matrix
    """[LANES, D or the columns]: the features, and later the slopes."""
    turned: Matrix
    """[D, LANES]"""
    z: Matrix
    """[columns, LANES]. The label's logits come first."""
    own: Matrix
    """[LANES, LANES]: the terms of each row's product with its label's row of W."""
    slots: Matrix


def _take_row(i: int, k: int, x: Matrix, targets: Targets, model: Model, tile: Tile) -> None:
    """Row i as the tile's row k. The label of the next tile's row k is not checked yet, but may be prefetched."""
    label = targets.labels[i]
    slot = -1 if label == targets.ignored else locate(label, model.lookup)
    later = 0 if present(model.lookup.held) else targets.labels[min(i + LANES, len(x) - 1)]
    terms = cast(0, tile.z)
    if present(model.bias):
        prefetch_vector(model.bias, later, 0)
        terms = where(positions(x) == 0, cast(model.bias[max(slot, 0)], tile.z), terms)
    c = 0
    while c < x.shape[1]:
        prefetch_vector(x, i + LANES, c)
        prefetch_vector(model.w, later, c)
        features = load(x, i, c)
        store_whole(tile.rows, k, c, features)
        terms = fma(features, load(model.w, max(slot, 0), c), terms)
        c = hidden(c + LANES)
    prefetch_vector(model.w, later, x.shape[1] - 1)
    store_whole(tile.own, k, 0, terms)
    tile.slots[k] = slot


def _multiply(w: Matrix, j: int, turned: Matrix, z: Matrix) -> None:
    """The products with the ALIGNED rows of `w` from j on."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = cast(0, z)
    d = 0
    while d < w.shape[1]:
        features = load_whole(turned, d, 0)
        s0, s1 = fma(w[j, d], features, s0), fma(w[j + 1, d], features, s1)
        s2, s3 = fma(w[j + 2, d], features, s2), fma(w[j + 3, d], features, s3)
        s4, s5 = fma(w[j + 4, d], features, s4), fma(w[j + 5, d], features, s5)
        s6, s7 = fma(w[j + 6, d], features, s6), fma(w[j + 7, d], features, s7)
        d = hidden(d + 1)
    store_whole(z, j, 0, s0)
    store_whole(z, j + 1, 0, s1)
    store_whole(z, j + 2, 0, s2)
    store_whole(z, j + 3, 0, s3)
    store_whole(z, j + 4, 0, s4)
    store_whole(z, j + 5, 0, s5)
    store_whole(z, j + 6, 0, s6)
    store_whole(z, j + 7, 0, s7)


def _write_logits(top: int, count: int, x: Matrix, targets: Targets, model: Model, listed: Listed, tile: Tile) -> int:
    """SampledLogits of `count` rows, into `tile.z`. Returns the first bad row, or −1."""
    z = tile.z
    for k in range(LANES):
        i = top + min(k, count - 1)
        if counted_labels(targets, i, model.lookup.height) == BAD:
            return i
        _take_row(i, k, x, targets, model, tile)
    for c in range(0, x.shape[1], LANES):
        turn_square(tile.rows, 0, c, tile.turned, c, 0)
    for j in range(0, len(listed.rows), ALIGNED):
        _multiply(listed.rows, j, tile.turned, z)
    add_up_rows(tile.own, LANES, as_row(z))
    labels = cast(load(as_row(targets.labels), 0, top), np.int64)
    log_q = cast(log(expected_count(labels, listed.law)), z)
    store_whole(z, 0, 0, tol_vector(load_whole(z, 0, 0) - log_q))
    for j in range(1, 1 + listed.law.samples):
        logits = load_whole(z, j, 0) + model.shift[j]
        store_whole(z, j, 0, tol_vector(where(labels == model.classes[j], logits - model.penalty, logits)))
    return -1


def _exponentiate(z: Matrix, columns: int) -> tuple[Vector, Vector]:
    """Turn logits into exp(z − top). Returns `top` and `rest`, as in `kernels/softmax.py`."""
    top, best = lane_maxima(z, columns)
    rest = cast(0, z)
    for j in range(columns):
        terms = exp_nonpositive(load_whole(z, j, 0) - top)
        store_whole(z, j, 0, terms)
        rest += where(best == j, 0, terms)
    return top, rest


def forward(start: int, stop: int, x: Matrix, targets: Targets, sides: Any, loss: Matrix, tile: Tile) -> int:
    """`sides` is the model and the list."""
    model, listed = sides
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        bad = _write_logits(first, count, x, targets, model, listed, tile)
        if bad >= 0:
            return bad
        own = load_whole(tile.z, 0, 0)
        top, rest = _exponentiate(tile.z, 1 + listed.law.samples)
        store_first(loss, 0, first, where(load_whole(tile.slots, 0, 0) < 0, 0, top - own + log1p(rest)), count)
    return -1


def slopes(start: int, stop: int, panel: Panel, sides: Any, out: Slopes, tile: Tile) -> int:
    """As `portable.slopes`, with the products. An item is a tile."""
    model, listed = sides
    z = tile.z
    columns = 1 + listed.law.samples
    for first in range(start * LANES, stop * LANES, LANES):
        count = min(LANES, len(panel.x) - first)
        bad = _write_logits(first, count, panel.x, panel.targets, model, listed, tile)
        if bad >= 0:
            return bad
        rest = _exponentiate(z, columns)[1]
        store_whole(z, 0, 0, load_whole(z, 0, 0) - 1 - rest)  # in an order that does not cancel
        slots = load_whole(tile.slots, 0, 0)
        scale = load(as_row(out.dy), 0, first) / (1 + rest)
        for j in range(len(z)):
            store_whole(z, j, 0, where((slots >= 0) & (j < columns), load_whole(z, j, 0) * scale, 0))
        store_first(panel.slots, 0, first, slots, count)
        store_first(out.at_labels, 0, first, load_whole(z, 0, 0), count)
        for j in range(0, len(z), LANES):
            turn_square(z, j, 0, tile.rows, 0, j)
        for k in range(count):
            for j in range(0, out.dx.shape[1], LANES):
                store_over(out.dx, first + k, j, load_whole(tile.rows, k, j), first + count)
    return -1


def _tile(plan: Plan) -> Tile | None:
    """None if the job has to go the general way."""
    width, columns = (size + -size % LANES for size in (plan["D"], plan["NT+S"]))
    if plan["NT"] > 1 or plan.attrs["num_samples"] > MOST_SAMPLES or width * columns * plan.dtype.itemsize > MOST_BYTES:
        return None
    return Tile(
        rows=scratch(LANES, max(width, columns), plan.dtype),
        turned=scratch(width, LANES, plan.dtype),
        z=scratch(columns, LANES, plan.dtype),
        own=scratch(LANES, LANES, plan.dtype),
        slots=scratch(1, LANES, np.int64),
    )


def _row_bytes(plan: Plan) -> int:
    """What a row costs."""
    return 256 + plan["D"] * (8 + plan["NT+S"] // 2) + 16 * plan["NT+S"]


class Forward(portable.Forward):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        if (tile := self.plan.kept[_tile]) is None:
            return super().__call__(block)
        self.gather_samples(block)
        args = block["X"], block.targets, (self.model, Listed(self.sampled, self.law)), block["Loss"], tile
        self.launcher.run(forward, len(block.rows), self.plan.kept[_row_bytes], *args)


class Gradient(portable.Gradient):
    launcher: Threads

    def write_slopes(self, panel: Panel, out: Slopes) -> None:
        if (tile := self.plan.kept[_tile]) is None:
            return super().write_slopes(panel, out)
        args = panel, (self.model, Listed(self.sampled, self.law)), out, tile
        self.launcher.run(slopes, self.launcher.vectors(len(panel.x)), LANES * self.plan.kept[_row_bytes], *args)
