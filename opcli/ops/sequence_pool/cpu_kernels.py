"""The CPU loops of sequence-pool.

Row numbers count from the start of the whole tensor, and `x` holds its rows from `first` on. Sums read `x` in a
straight line, which is what memory serves fastest. The maximum has more to carry, so it takes a band of rows one
vector of columns at a time, in registers, while a prefetch runs in a straight line ahead of it.
"""

import math

import numpy as np

from opcli.host import Array
from opcli.kernels.jit import helper, kernel
from opcli.kernels.simd import (
    LANES,
    cast,
    load,
    load_whole,
    prefetch,
    prefetch_vector,
    store,
    store_over,
    store_whole,
    stream,
    until_aligned,
    where,
)

BAND = 2048  # entries
AHEAD = 4096  # entries
NEAR = 512  # entries; enough where the reads themselves run in a straight line


@helper
def divisor(length: int, power: float) -> float:
    return 1.0 if power == 0 else length if power == 1 else math.sqrt(length)


@helper
def divided(total: Array, count: float, out: Array) -> Array:
    """Rounding to float32 hides the error of a reciprocal, which is much quicker."""
    return total / count if out.itemsize == 8 else total * (1 / count)


@kernel
def add_narrow(
    start: int,
    stop: int,
    x: Array,
    first: int,
    begins: Array,
    ends: Array,
    longest: int,
    power: float,
    pad: float,
    sums: Array,
    out: Array,
    flat: Array,
) -> None:
    """As `add`, for rows that fit one vector. `flat` is `x` as one row."""
    width = x.shape[1]
    packed = LANES // width
    for s in range(start, stop):
        begin, end = begins[s] - first, ends[s] - first
        if begin < 0 or end > len(x) or end - begin > longest:
            continue
        # Lanes past the width hold the rows that follow. Nothing looks at them, so they need no mask.
        total, at = cast(0, sums), begin * width
        if packed > 1 and end - begin > 4 * packed:  # add several rows side by side, then fold the copies
            while at + packed * width <= end * width:
                prefetch_vector(flat, 0, at + AHEAD)
                total += cast(load(flat, 0, at), sums)
                at += packed * width
            store(sums, 0, 0, total)
            for copy in range(1, packed):
                total += load(sums, 0, copy * width)
        while at < end * width:
            prefetch_vector(flat, 0, at + AHEAD)
            total += cast(load(flat, 0, at), sums)
            at += width
        pooled = divided(total, divisor(end - begin, power), out) if end > begin else cast(pad, sums)
        store_over(out, s, 0, pooled, stop)


@kernel
def add(
    start: int,
    stop: int,
    x: Array,
    first: int,
    begins: Array,
    ends: Array,
    longest: int,
    power: float,
    pad: float,
    sums: Array,
    out: Array,
) -> None:
    """Sum, in float64, each sequence that lies in `x` and has at most `longest` rows.

    The rows of `out` for the other sequences are spoilt. `sums` has a vector to spare.
    """
    width = x.shape[1]
    for s in range(start, stop):
        begin, end = begins[s] - first, ends[s] - first
        if begin < 0 or end > len(x) or end - begin > longest:
            continue
        for c in range(0, width, LANES):
            store_whole(sums, 0, c, 0)
        for row in range(begin, end):
            for c in range(0, width, LANES):
                prefetch_vector(x, row, c + NEAR)
                store_whole(sums, 0, c, load_whole(sums, 0, c) + cast(load(x, row, c), sums))
        count = divisor(end - begin, power)
        for c in range(0, width, LANES):
            store_over(out, s, c, divided(load_whole(sums, 0, c), count, out) if end > begin else cast(pad, sums), stop)


@kernel
def maximum(
    start: int,
    stop: int,
    x: Array,
    first: int,
    begins: Array,
    ends: Array,
    longest: int,
    nan_wins: bool,
    heads: Array,
    pad: float,
    values: Array,
    rows: Array,
    out: Array,
    index: Array,
) -> None:
    """As `add`. Unless `nan_wins`, a NaN counts only in the first row of a piece that `heads` marks."""
    width = x.shape[1]
    band = max(BAND // width, 8)
    for s in range(start, stop):
        begin, end = begins[s] - first, ends[s] - first
        if begin < 0 or end > len(x) or end - begin > longest:
            continue
        is_head, top, ahead = len(heads) == 0 or heads[s], begin, begin * width + AHEAD
        while True:
            bottom = min(top + band, end)
            for c in range(0, width, LANES):
                best, where_best, step = cast(-math.inf, x), cast(0, rows), min(width - c, LANES)
                if top > begin:
                    best, where_best = load(values, 0, c), load(rows, 0, c)
                elif begin == end:
                    best = cast(pad, x)
                elif is_head:
                    best = load(x, begin, c)
                for row in range(top, bottom):
                    prefetch_vector(x, 0, ahead)
                    ahead += step
                    value = load(x, row, c)
                    better = ~(value <= best) & (best == best) if nan_wins else value > best
                    best, where_best = where(better, value, best), where(better, row - begin, where_best)
                if bottom < end:
                    store(values, 0, c, best)
                    store(rows, 0, c, where_best)
                else:
                    store_over(out, s, c, best, stop)
                    if len(index):
                        store_over(index, s, c, cast(where_best, index) + (begins[s] if end > begin else -1), stop)
            if bottom == end:
                break
            top = bottom


@kernel
def pick(start: int, stop: int, x: Array, first: int, offsets: Array, last: bool, pad: float, out: Array) -> None:
    """Copy each sequence's first or last row, if it lies in `x`."""
    for s in range(start, stop):
        if s + 8 < stop:
            prefetch(x, offsets[s + 8 + last] - last - first, 0)
        row, empty = offsets[s + last] - last - first, offsets[s] == offsets[s + 1]
        if empty or 0 <= row < len(x):
            for c in range(0, x.shape[1], LANES):
                store(out, s, c, cast(pad, x) if empty else load(x, row, c))


@kernel
def spread(
    start: int, stop: int, dy: Array, first: int, offsets: Array, power: float, rows: int, tile: Array, flat: Array
) -> None:
    """Over rows of the gradient, `flat` as one row: each gets its sequence's `dy`, scaled.

    `rows` of them at a time are laid out in `tile`, which has a vector to spare, and streamed from there.
    """
    s, above, width = 0, len(dy), dy.shape[1]
    while above - s > 1:
        middle = (s + above) >> 1
        if offsets[middle] - first <= start:
            s = middle
        else:
            above = middle
    for top in range(start, stop, rows):
        row, bottom = top, min(top + rows, stop)
        while row < bottom:
            end = min(offsets[s + 1] - first, bottom)
            scale = cast(1 / divisor(offsets[s + 1] - offsets[s], power), dy)
            for c in range(0, width, LANES):
                if c and c + LANES > width:  # overlap the columns before, since spilling over would spoil a row
                    c = width - LANES
                slope, at = load(dy, s, c) * scale, (row - top) * width + c
                while at < (end - top) * width:
                    store(tile, 0, at, slope)
                    at += width
            row, s = end, s + (end == offsets[s + 1] - first)
        base, count = top * width, (bottom - top) * width
        at = min(until_aligned(flat, 0, base), count)
        for k in range(at):
            flat[0, base + k] = tile[0, k]
        while at + LANES <= count:
            stream(flat, 0, base + at, load(tile, 0, at))
            at += LANES
        for k in range(at, count):
            flat[0, base + k] = tile[0, k]


@kernel
def route(start: int, stop: int, dy: Array, first: int, offsets: Array, index: Array, dx: Array) -> int:
    """Each entry's gradient goes to the row that `index` names."""
    for s in range(start, stop):
        begin, end = offsets[s], offsets[s + 1]
        low, high = (np.int64(-1), np.int64(0)) if begin == end else (begin, end)
        for c in range(dx.shape[1]):
            row = index[s, c]
            if row < low or row >= high:
                return s
            if first <= row < first + len(dx):
                dx[row - first, c] = dy[s, c]
    return -1


@kernel
def place(start: int, stop: int, dy: Array, first: int, offsets: Array, last: bool, dx: Array) -> None:
    """Each sequence's gradient goes to its first or last row."""
    for s in range(start, stop):
        row = offsets[s + last] - last - first
        if offsets[s] < offsets[s + 1] and 0 <= row < len(dx):
            for c in range(0, dx.shape[1], LANES):
                store(dx, row, c, load(dy, s, c))
