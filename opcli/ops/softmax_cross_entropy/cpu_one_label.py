"""The CPU's kernels of softmax-cross-entropy for one hard label a row.

The loss is log1p(Σ exp(x − x[label])) over the other classes. That needs no maximum, so it takes one pass, and it keeps
its digits however confident the row is. The gradient scales the same terms. A row whose sum is too large goes the
general way.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import CACHED, LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    any_of,
    as_row,
    cast,
    exp_moderate,
    first_of,
    fma,
    hidden,
    lane,
    load,
    load_whole,
    log1p,
    positions,
    prefetch_vector,
    store_first,
    store_over,
    store_whole,
    stream,
    total,
    type_of,
    until_aligned,
    where,
)
from opcli.kernels.softmax import PART, Slopes, softmax_gradient, softmax_loss
from opcli.kernels.targets import Targets
from opcli.kernels.tiles import add_up_rows

CAP = 70.0  # of a difference of logits
TOO_LARGE = 1e30  # a little under exp(CAP)
TOO_COARSE = 1e8  # a sum from which the largest terms come from differences that have lost too many digits
NARROW = 4 * LANES  # columns
TILE = 4 * LANES  # rows whose sums are taken before their logarithms
AHEAD = 4096  # entries


class Tile(NamedTuple):
    sums: Matrix
    """One row of TILE entries."""
    terms: Matrix
    """[TILE, K] for narrow rows, and one row for the gradient of wider ones. The label's term is 0."""


def _capped(differences: Vector) -> Vector:
    return where(differences > CAP, CAP, differences)


def _terms(differences: Vector, is_label: Vector) -> Vector:
    return where(is_label, 0, exp_moderate(_capped(differences)))


def _wide_sum(x: Matrix, i: int, label: int, tile: Tile, keeps_terms: bool) -> float:
    """It is NaN unless x[label] is finite."""
    own = x[i, label]
    rest = own * 0.0
    sums = cast(0, x)
    c = 0
    while c + LANES < x.shape[1]:
        prefetch_vector(x, i, c + AHEAD)
        terms = _terms(load_whole(x, i, c) - own, positions(x) == label - c)
        sums += terms
        if keeps_terms:
            store_whole(tile.terms, 0, c, terms)
        c += LANES
        if c & (PART - 1) == 0:
            rest += total(sums)
            sums = cast(0, x)
    prefetch_vector(x, i, c + AHEAD)
    terms = _terms(load(x, i, c, -math.inf) - own, positions(x) == label - c)
    if keeps_terms:
        store_whole(tile.terms, 0, c, terms)
    return rest + total(sums + terms)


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


def _first_bad(top: int, count: int, x: Matrix, targets: Targets) -> int:
    """The first of these rows whose label is out of range, or −1."""
    for k in range(0, count, LANES):
        some = cast(load(as_row(targets.labels), 0, top + k), np.int64)
        is_bad = ((some < 0) | (some >= x.shape[1])) & (some != targets.ignored) & (positions(x) < count - k)
        if any_of(is_bad):
            return top + k + first_of(is_bad)
    return -1


def loss_from_label(start: int, stop: int, x: Matrix, targets: Targets, loss: Matrix, tile: Tile) -> int:
    labels = as_row(targets.labels)
    for top in range(start, stop, TILE):
        count = min(TILE, stop - top)
        bad = _first_bad(top, count, x, targets)
        if bad >= 0:
            return bad
        if 0 < x.shape[1] <= NARROW:
            _narrow_sums(top, count, x, targets, tile)
        else:
            for k in range(count):
                if labels[top + k] != targets.ignored:
                    tile.sums[k] = _wide_sum(x, top + k, labels[top + k], tile, False)
        for k in range(0, count, LANES):
            is_live = (cast(load(labels, 0, top + k), np.int64) != targets.ignored) & (positions(x) < count - k)
            sums = where(is_live, load_whole(tile.sums, 0, k), 0)
            store_first(loss, 0, top + k, log1p(sums), count - k)
            for i in range(top + k, min(top + k + LANES, stop) if any_of(~(sums < TOO_LARGE)) else 0):
                if not lane(sums, i - top - k) < TOO_LARGE:
                    softmax_loss(i, x, targets, loss)
    return -1


def _write_row(terms: Matrix, k: int, form: Any, dx: Matrix, i: int, stop: int) -> None:
    """dx[i] = terms[k] · scale − less. Every entry goes through the same vector code, wherever `dx` lies."""
    scale, less = cast(form[0], terms), cast(-form[1], terms)
    width = dx.shape[1]
    if width < PART or len(dx) * width * dx.itemsize <= CACHED:
        c = 0
        while c < width:
            store_over(dx, i, c, fma(load_whole(terms, k, c), scale, less), stop)
            c = hidden(c + LANES)
        return
    for c in (0, LANES, width - 2 * LANES, width - LANES):
        store_whole(dx, i, c, fma(load_whole(terms, k, c), scale, less))
    for c in range(until_aligned(dx, i, 0), width - LANES + 1, LANES):
        stream(dx, i, c, fma(load_whole(terms, k, c), scale, less))


def gradient_from_label(start: int, stop: int, x: Matrix, targets: Targets, slopes: Slopes, tile: Tile) -> int:
    real = type_of(x)
    is_narrow = 0 < x.shape[1] <= NARROW
    share = real(slopes.smoothing / max(x.shape[1], 1))
    for top in range(start, stop, TILE):
        count = min(TILE, stop - top)
        bad = _first_bad(top, count, x, targets)
        if bad >= 0:
            return bad
        if is_narrow:
            _narrow_sums(top, count, x, targets, tile)
        for i in range(top, top + count):
            label = targets.labels[i]
            rest = real(math.nan)
            if label != targets.ignored:
                rest = tile.sums[i - top] if is_narrow else real(_wide_sum(x, i, label, tile, True))
            dy = slopes.dy[i]
            if rest < TOO_COARSE and math.isfinite(dy):
                scale = dy / (real(1) + rest)
                _write_row(tile.terms, i - top if is_narrow else 0, (scale, dy * share), slopes.dx, i, stop)
                slopes.dx[i, label] = dy * (real(slopes.smoothing) - share) - rest * scale
            else:
                softmax_gradient(i, x, targets, slopes)
    return -1
