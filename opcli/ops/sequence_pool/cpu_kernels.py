"""The CPU loops of pooling that read or write every row.

Sums are kept in float64. A kernel takes a band of rows a few columns at a time, in registers, while a prefetch runs in
a straight line ahead of it, which is what memory serves fastest. The kernels go over the items of a `Cut`, and may
overwrite the results of long sequences.
"""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    cast,
    fma,
    load,
    load_whole,
    prefetch,
    prefetch_vector,
    present,
    store,
    store_over,
    store_whole,
    stream,
    until_aligned,
    where,
)
from opcli.kernels.scalars import last_at_most
from opcli.ops.sequence_pool.rows import BAD, Cut, Pooled, Rows, Rule, claim, divisor, end_row, length, source

BAND = 2048  # entries
AHEAD = 4096  # entries
MOST_BAND = 32  # rows; a power of two, so that dividing by it, which keeps a float32 sum from overflowing, is exact
LOOKUPS = 32  # rows of a table that are on their way at a time


def _counts(rows: Rows, row: int) -> bool:
    """Without ids or a mask it is a constant, which takes a branch out of the inner loops."""
    return row >= 0 or not (present(rows.ids) or present(rows.mask))


def _look_ahead(rows: Rows, r: int) -> None:
    """Start to fetch the table's row for a later id."""
    row = source(rows, r + LOOKUPS) if r + LOOKUPS < len(rows.ids) else -1
    if present(rows.ids) and row >= 0:
        size = min(rows.values.shape[1], 512 // rows.values.itemsize)
        for c in range(0, size, 64 // rows.values.itemsize):
            prefetch(rows.values, row, c)
        prefetch(rows.values, row, size - 1)


def _term(rows: Rows, r: int, values: Vector) -> Vector:
    return cast(values, np.float64) * rows.weights[r, 0] if present(rows.weights) else cast(values, np.float64)


def _deliver(total: Vector, item: int, c: int, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled, stop: int) -> None:
    if item < cut.slots:
        store(pieces.values, item, c, total)
        return
    count = length(cut, item - cut.slots)
    scale = divisor(float(count), rule.roots, 1.0)
    # Rounding to float32 hides the error of a reciprocal, which is much quicker.
    pooled = total if rule.roots == 0 else total / scale if out.values.itemsize == 8 else total * (1 / scale)
    store_over(
        out.values,
        item - cut.slots,
        c,
        pooled if count else cast(cast(rule.pad, out.values), np.float64),
        stop - cut.slots,
    )


def add_narrow(
    start: int,
    stop: int,
    rows: Rows,
    cut: Cut,
    rule: Rule,
    out: Pooled,
    pieces: Pooled,
    owners: Matrix,
    flat: Matrix,
    sums: Matrix,
) -> int:
    """For rows that fit one vector. `flat` is `rows.values` as one row.

    Lanes past the width hold the rows that follow. Nothing looks at them, so they need no mask.
    """
    width = out.values.shape[1]
    packed = LANES // max(width, 1)
    for item in range(start, stop):
        s, begin, end = claim(cut, item, owners)
        if s < 0:
            continue
        total = cast(0, sums)
        if not (present(rows.mask) or present(rows.ids)) and packed > 1 and end - begin > 4 * packed:
            while begin + packed <= end:  # add several rows side by side, then fold the copies
                prefetch_vector(flat, 0, begin * width + AHEAD)
                total += cast(load(flat, 0, begin * width), sums)
                begin += packed
            store(sums, 0, 0, total)
            for copy in range(1, packed):
                total += load(sums, 0, copy * width)
        for r in range(begin, end):
            if present(rows.ids):
                later = source(rows, min(r + LOOKUPS, len(rows.ids) - 1))
                prefetch(flat, 0, later * width)
                prefetch(flat, 0, later * width + LANES - 1)
            else:
                prefetch(flat, 0, r * width + AHEAD)
            row = source(rows, r)
            if row >= 0:
                total += _term(rows, r, load(flat, 0, row * width))
            elif row == BAD:
                return item
        _deliver(total, item, 0, cut, rule, out, pieces, stop)
    return -1


def _pair_at(c: int, width: int) -> tuple[int, int]:
    """The columns of two vectors. The row's last one overlaps the one before, as reading past it may cost a miss."""
    return min(c, width - LANES), min(c + LANES, width - LANES)


def _add_pair(
    rows: Rows, top: int, bottom: int, c: int, a: Vector, b: Vector, scale: float
) -> tuple[Vector, Vector, bool]:
    """Add two vectors of columns of these rows, times `scale`, in the type of `a` and `b`. And whether an id is bad."""
    x = rows.values
    bad = False
    first, second = _pair_at(c, x.shape[1])
    step = min(x.shape[1] - c, 2 * LANES)
    ahead = top * x.shape[1] + c * (bottom - top) + max(2 * AHEAD // x.itemsize, (bottom - top) * x.shape[1])
    for r in range(top, bottom):
        row = source(rows, r)
        if present(rows.ids):
            later = source(rows, min(r + LOOKUPS, len(rows.ids) - 1))
            prefetch_vector(x, later, first)
            prefetch_vector(x, later, second)
            prefetch(x, later, second + LANES - 1)
        elif _counts(rows, row):
            prefetch_vector(x, 0, ahead + (r - top) * step)
            if x.itemsize > 2:
                prefetch_vector(x, 0, ahead + (r - top) * step + LANES)
        if _counts(rows, row):
            weight = scale * rows.weights[r, 0] if present(rows.weights) else scale
            a, b = fma(load_whole(x, row, first), weight, a), fma(load_whole(x, row, second), weight, b)
        else:
            bad |= row == BAD
    return a, b, bad


def add(
    start: int, stop: int, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled, owners: Matrix, sums: Matrix
) -> int:
    """For rows of more than a vector. `sums`, which has two vectors to spare, carries the totals from band to band."""
    x = rows.values
    width = out.values.shape[1]
    band = min(max(4 * BAND // (width * x.itemsize), 4), MOST_BAND)
    for item in range(start, stop):
        s, begin, end = claim(cut, item, owners)
        top = begin
        while s >= 0:
            bottom = min(top + band, end)
            for c in range(0, width, 2 * LANES):
                a = load_whole(sums, 0, c) if top > begin else cast(0, sums)
                b = load_whole(sums, 0, c + LANES) if top > begin else cast(0, sums)
                if x.itemsize == 2 and not present(rows.weights):  # float32 has bits to spare for a band of these
                    low, high, bad = _add_pair(rows, top, bottom, c, cast(0, x), cast(0, x), 1 / MOST_BAND)
                    a, b = fma(low, MOST_BAND, a), fma(high, MOST_BAND, b)
                else:
                    a, b, bad = _add_pair(rows, top, bottom, c, a, b, 1.0)
                if bad:
                    return item
                if bottom < end:
                    store_whole(sums, 0, c, a)
                    store_whole(sums, 0, c + LANES, b)
                    continue
                first, second = _pair_at(c, width)
                _deliver(a, item, first, cut, rule, out, pieces, stop)
                _deliver(b, item, second, cut, rule, out, pieces, stop)
            if bottom == end:
                break
            top = bottom
    return -1


def maximum(
    start: int,
    stop: int,
    rows: Rows,
    cut: Cut,
    rule: Rule,
    out: Pooled,
    pieces: Pooled,
    owners: Matrix,
    tops: Matrix,
    places: Matrix,
) -> int:
    """`tops` and `places`, which have a vector to spare, carry the maxima and their rows from band to band."""
    x = rows.values
    width = out.values.shape[1]
    band = max(BAND // max(width, 1), 8)
    for item in range(start, stop):
        s, begin, end = claim(cut, item, owners)
        if s < 0:
            continue
        head = end_row(cut, s, False) - cut.first
        top = begin
        ahead = begin * width + AHEAD
        head_row = source(rows, head) if begin <= head < end else -1
        while True:
            bottom = min(top + band, end)
            for r in range(top, bottom if present(rows.ids) else top):
                _look_ahead(rows, r)
                if source(rows, r) == BAD:
                    return item
            for c in range(0, width, LANES):
                best = cast(-math.inf, tops)
                place = cast(-1, places)
                step = min(width - c, LANES)
                if top > begin:
                    best, place = load_whole(tops, 0, c), load_whole(places, 0, c)
                elif head_row >= 0:
                    best = load(x, head_row, c)
                    place = cast(head - begin, places)
                for r in range(top, bottom):
                    row = source(rows, r)
                    if _counts(rows, row):
                        if not present(rows.ids):
                            prefetch_vector(x, 0, ahead + (r - top) * step)
                        value = load_whole(x, row, c) if step == LANES else load(x, row, c)
                        better = ~(value <= best) & (best == best) if rule.nan_wins else value > best
                        best = where(better, value, best)
                        place = where(better, r - begin, place)
                ahead += (bottom - top) * step
                if bottom < end:
                    store_whole(tops, 0, c, best)
                    store_whole(places, 0, c, place)
                    continue
                index = where(cast(place, np.int64) < 0, -1, cast(place, np.int64) + (cut.first + begin))
                if item < cut.slots:
                    store(pieces.values, item, c, best)
                    store(pieces.chosen, item, c, index)
                else:
                    store_over(out.values, s, c, best if head_row >= 0 else cast(rule.pad, tops), stop - cut.slots)
                    if present(out.chosen):
                        store_over(out.chosen, s, c, index, stop - cut.slots)
            if bottom == end:
                break
            top = bottom
    return -1


def spread(start: int, stop: int, mask: Matrix, cut: Cut, roots: int, dy: Matrix, flat: Matrix, tile: Matrix) -> None:
    """Over rows of the gradient, `flat` as one row: each gets its sequence's `dy`, scaled.

    `cut.tile` of them at a time are laid out in `tile`, which has a vector to spare, and streamed from there.
    """
    s = last_at_most(cut.offsets, len(dy), cut.first + start)
    width = dy.shape[1]
    for top in range(start, stop, cut.tile):
        row = top
        bottom = min(top + cut.tile, stop)
        while row < bottom:
            end = min(cut.offsets[s + 1] - cut.first, bottom)
            scale = cast(1 / divisor(float(length(cut, s)), roots, 1.0), dy)
            for c in range(0, width, LANES):
                if c and c + LANES > width:  # overlap the columns before, since spilling over would spoil a row
                    c = width - LANES
                slope = load(dy, s, c) * scale
                for r in range(row, end):
                    store_whole(
                        tile, 0, (r - top) * width + c, cast(0, dy) if present(mask) and mask[r, 0] == 0 else slope
                    )
            row = end
            s = s + 1 if end == cut.offsets[s + 1] - cut.first else s
        base = top * width
        count = (bottom - top) * width
        at = min(until_aligned(flat, 0, base), count)
        for k in range(at):
            flat[0, base + k] = tile[0, k]
        while at + LANES <= count:
            stream(flat, 0, base + at, load_whole(tile, 0, at))
            at += LANES
        for k in range(at, count):
            flat[0, base + k] = tile[0, k]
