"""The CPU loops of pooling that read or write every row.

Sums read the rows in a straight line, which is what memory serves fastest, and add them in float64. The maximum has
more to carry, so it takes a band of rows one vector of columns at a time, in registers, while a prefetch runs in a
straight line ahead of it. The kernels go over the items of a `Cut`, and may overwrite the results of long sequences.
"""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    cast,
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
NEAR = 2048  # bytes; enough where the reads themselves run in a straight line
LOOKUPS = 24  # rows of a table that are on their way at a time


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
    pooled = total / scale if out.values.itemsize == 8 else total * (1 / scale)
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
            _look_ahead(rows, r)
            if not present(rows.ids):
                prefetch(flat, 0, r * width + AHEAD)
            row = source(rows, r)
            if row >= 0:
                total += _term(rows, r, load(flat, 0, row * width))
            elif row == BAD:
                return item
        _deliver(total, item, 0, cut, rule, out, pieces, stop)
    return -1


def _fetch(rows: Rows, r: int, row: int, c: int) -> Vector:
    if not present(rows.ids):
        prefetch_vector(rows.values, row, c + max(NEAR // rows.values.itemsize, 4 * rows.values.shape[1]))
    return _term(rows, r, load(rows.values, row, c))


def add(
    start: int, stop: int, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled, owners: Matrix, sums: Matrix
) -> int:
    """Four rows go into each pass over `sums`, which has a vector to spare."""
    width = out.values.shape[1]
    for item in range(start, stop):
        s, begin, end = claim(cut, item, owners)
        if s < 0:
            continue
        for c in range(0, width, LANES):
            store_whole(sums, 0, c, 0)
        for r in range(begin, end, 4):
            for k in range(r, min(r + 4, end)):
                _look_ahead(rows, k)
            if r + 4 <= end:
                r0, r1, r2, r3 = source(rows, r), source(rows, r + 1), source(rows, r + 2), source(rows, r + 3)
                if r0 | r1 | r2 | r3 >= 0:
                    for c in range(0, width, LANES):
                        total = load_whole(sums, 0, c) + _fetch(rows, r, r0, c) + _fetch(rows, r + 1, r1, c)
                        store_whole(sums, 0, c, total + _fetch(rows, r + 2, r2, c) + _fetch(rows, r + 3, r3, c))
                    continue
            for k in range(r, min(r + 4, end)):
                row = source(rows, k)
                if row == BAD:
                    return item
                for c in range(0, width if row >= 0 else 0, LANES):
                    store_whole(sums, 0, c, load_whole(sums, 0, c) + _fetch(rows, k, row, c))
        for c in range(0, width, LANES):
            _deliver(load_whole(sums, 0, c), item, c, cut, rule, out, pieces, stop)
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
    x, width = rows.values, out.values.shape[1]
    band = max(BAND // max(width, 1), 8)
    for item in range(start, stop):
        s, begin, end = claim(cut, item, owners)
        if s < 0:
            continue
        head, top, ahead = end_row(cut, s, False) - cut.first, begin, begin * width + AHEAD
        head_row = source(rows, head) if begin <= head < end else -1
        while True:
            bottom = min(top + band, end)
            for r in range(top, bottom if present(rows.ids) else top):
                _look_ahead(rows, r)
                if source(rows, r) == BAD:
                    return item
            for c in range(0, width, LANES):
                best, place, step = cast(-math.inf, tops), cast(-1, places), min(width - c, LANES)
                if top > begin:
                    best, place = load_whole(tops, 0, c), load_whole(places, 0, c)
                elif head_row >= 0:
                    best, place = load(x, head_row, c), cast(head - begin, places)
                for r in range(top, bottom):
                    row = source(rows, r)
                    if row >= 0:
                        if not present(rows.ids):
                            prefetch_vector(x, 0, ahead + (r - top) * step)
                        value = load(x, row, c)
                        better = ~(value <= best) & (best == best) if rule.nan_wins else value > best
                        best, place = where(better, value, best), where(better, r - begin, place)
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
    s, width = last_at_most(cut.offsets, len(dy), cut.first + start), dy.shape[1]
    for top in range(start, stop, cut.tile):
        row, bottom = top, min(top + cut.tile, stop)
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
            row, s = end, s + (end == cut.offsets[s + 1] - cut.first)
        base, count = top * width, (bottom - top) * width
        at = min(until_aligned(flat, 0, base), count)
        for k in range(at):
            flat[0, base + k] = tile[0, k]
        while at + LANES <= count:
            stream(flat, 0, base + at, load_whole(tile, 0, at))
            at += LANES
        for k in range(at, count):
            flat[0, base + k] = tile[0, k]
