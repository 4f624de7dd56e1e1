"""softmax-cross-entropy on the CPU.

With one label the loss is log1p(Σ exp(x − x[label])) over the other classes. That needs no maximum, so it takes one
pass, and it keeps its digits however confident the row is. A row whose sum is too large goes the general way.
"""

import math
from typing import NamedTuple

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    any_of,
    as_row,
    cast,
    exp_moderate,
    first_of,
    hidden,
    lane,
    load,
    load_whole,
    log1p,
    positions,
    prefetch_vector,
    store_first,
    store_whole,
    total,
    type_of,
    where,
)
from opcli.kernels.ranking import Metrics
from opcli.kernels.signature import scratch
from opcli.kernels.softmax import PART, softmax_loss
from opcli.kernels.targets import Targets
from opcli.kernels.tiles import add_up_rows
from opcli.ops.job import Block
from opcli.ops.metrics import has_metrics
from opcli.ops.plan import Plan
from opcli.ops.softmax_cross_entropy import cpu_metrics, portable
from opcli.ops.softmax_cross_entropy.portable import Gradient

__all__ = ["Forward", "Gradient"]
CAP = 70.0  # of a difference of logits
TOO_LARGE = 1e30  # a little under exp(CAP)
NARROW = 4 * LANES  # columns
TILE = 4 * LANES  # rows whose sums are taken before their logarithms
AHEAD = 4096  # entries


class Tile(NamedTuple):
    sums: Matrix
    """One row of TILE entries."""
    terms: Matrix
    """[TILE, K], for narrow rows alone."""


def _capped(differences: Vector) -> Vector:
    return where(differences > CAP, CAP, differences)


def _added(sums: Vector, differences: Vector, is_label: Vector) -> Vector:
    return where(is_label, sums, sums + exp_moderate(_capped(differences)))


def _wide_sum(x: Matrix, i: int, label: int) -> float:
    """It is NaN unless x[label] is finite."""
    own = x[i, label]
    rest = own * 0.0
    sums = cast(0, x)
    c = 0
    while c + LANES < x.shape[1]:
        prefetch_vector(x, i, c + AHEAD)
        sums = _added(sums, load_whole(x, i, c) - own, positions(x) == label - c)
        c += LANES
        if c & (PART - 1) == 0:
            rest += total(sums)
            sums = cast(0, x)
    prefetch_vector(x, i, c + AHEAD)
    return rest + total(_added(sums, load(x, i, c, -math.inf) - own, positions(x) == label - c))


def _narrow_sums(top: int, count: int, x: Matrix, targets: Targets, tile: Tile) -> None:
    """The exponentials go through the tile as one row, so that no lane is idle."""
    terms = tile.terms
    real = type_of(terms)
    width = x.shape[1]
    flat = as_row(x)
    for k in range(count):
        label = targets.labels[top + k]
        own = real(0) if label == targets.ignored else x[top + k, label]
        c = 0
        while c < width:
            prefetch_vector(x, top + k, c + AHEAD)
            store_whole(terms, k, c, load(flat, 0, (top + k) * width + c) - own)
            c = hidden(c + LANES)
        if label != targets.ignored:
            terms[k, label] = own * real(0) - real(math.inf)
    for at in range(0, count * width, LANES):
        store_whole(terms, 0, at, exp_moderate(_capped(load_whole(terms, 0, at))))
    add_up_rows(terms, count, tile.sums)


def loss_from_label(start: int, stop: int, x: Matrix, targets: Targets, loss: Matrix, tile: Tile) -> int:
    labels = as_row(targets.labels)
    for top in range(start, stop, TILE):
        count = min(TILE, stop - top)
        for k in range(0, count, LANES):
            some = cast(load(labels, 0, top + k), np.int64)
            is_bad = ((some < 0) | (some >= x.shape[1])) & (some != targets.ignored) & (positions(x) < count - k)
            if any_of(is_bad):
                return top + k + first_of(is_bad)
        if 0 < x.shape[1] <= NARROW:
            _narrow_sums(top, count, x, targets, tile)
        else:
            for k in range(count):
                if labels[top + k] != targets.ignored:
                    tile.sums[k] = _wide_sum(x, top + k, labels[top + k])
        for k in range(0, count, LANES):
            is_live = (cast(load(labels, 0, top + k), np.int64) != targets.ignored) & (positions(x) < count - k)
            sums = where(is_live, load_whole(tile.sums, 0, k), 0)
            store_first(loss, 0, top + k, log1p(sums), count - k)
            for i in range(top + k, min(top + k + LANES, stop) if any_of(~(sums < TOO_LARGE)) else 0):
                if not lane(sums, i - top - k) < TOO_LARGE:
                    softmax_loss(i, x, targets, loss)
    return -1


def _tile(plan: Plan) -> Tile | None:
    """None if the job has to go the general way."""
    if plan.attrs["soft_label"] or plan.attrs["label_smoothing"] or plan["NT"] != 1 or plan["K"] >= 2**31:
        return None
    if has_metrics(plan):
        return None
    return Tile(scratch(1, TILE, plan.dtype), scratch(TILE, plan["K"] if plan["K"] <= NARROW else 0, plan.dtype))


class Forward(portable.Forward):
    launcher: Threads

    def with_metrics(self, block: Block, metrics: Metrics) -> None:
        x = block["Logits"]
        if x.shape[1] > cpu_metrics.MOST_CLASSES:
            return super().with_metrics(block, metrics)
        args = x, block.targets, block["Loss"], metrics, scratch(x.shape[1] + 2, LANES, self.plan.dtype)
        self.launcher.run(cpu_metrics.short_rows, len(x), 256 + 32 * x.shape[1], *args)

    def __call__(self, block: Block) -> None:
        x = block["Logits"]
        if (tile := self.plan.kept[_tile]) is None:
            return super().__call__(block)
        self.launcher.run(loss_from_label, len(x), 256 + 8 * x.shape[1], x, block.targets, block["Loss"], tile)
