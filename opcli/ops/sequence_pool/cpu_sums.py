"""The CPU's loop for SUM, AVERAGE and SQRT.

A strip of columns is added up in registers, in the job's own type. A long sequence is cut into bands, which are
added in float64, so nothing drifts. A sum that is not finite is taken again in float64, so nothing overflows on the
way. The bits depend on the sequence alone, and not on the strips.
"""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    add_strip,
    any_of,
    cast,
    fma,
    hidden,
    load_strip,
    load_whole,
    prefetch,
    present,
    rotated,
    store_strip,
    sum_of_parts,
    type_of,
    where,
)
from opcli.kernels.tables import locate
from opcli.ops.sequence_pool.cpu_items import AHEAD, FEW_LANES, fetch, lie_outside, results_of, rows_ahead, rows_of
from opcli.ops.sequence_pool.rows import BAD, Cut, Pooled, Rows, Rule, divisor, misses_rows, source

SHORT = 128  # rows that are added up in one go
BAND = 32  # rows of a longer sequence


def _add_rows(rows: Rows, top: int, bottom: int, c: int) -> tuple[Vector, int]:
    """The sum of a strip over these rows, and how many of them count, or BAD."""
    x = rows.values
    total = cast(0, x)
    count = bottom - top
    ahead = rows_ahead(rows, bottom)
    r = top
    while r < bottom:
        fetch(rows, r, ahead, c)
        row = rows.ids[r] if present(rows.ids) else r
        live = rows.mask[r] if present(rows.mask) else 1
        if live >> 1:
            return total, BAD
        if present(rows.mask) and not present(rows.ids) and LANES <= FEW_LANES:
            total += where(cast(cast(live, rows.mask), np.int32) != 0, load_strip(x, r, c), 0)
            count += live - 1
        elif live == 0 or (present(rows.ids) and row == rows.padding):
            count -= 1
        elif present(rows.ids) and np.uint64(row) >= np.uint64(rows.lookup.height):
            return total, BAD
        else:
            row = locate(row, rows.lookup)
            if present(rows.lookup.held) and row < 0:
                return total, BAD
            total = add_strip(x, row, c, rows.weights[r] if present(rows.weights) else 1, total)
        r = hidden(r + 1)
    return total, count


def _add_packed(x: Matrix, begin: int, end: int, side_by_side: int) -> Vector:
    """The sum of narrow rows, of which each vector takes several. Their number is a multiple of `side_by_side`."""
    width = x.shape[1]
    step = side_by_side * width
    sums = cast(cast(0, x), np.float64)
    for top in range(begin * width, end * width, BAND * step):
        total = cast(0, x)
        for at in range(top, min(top + BAND * step, end * width), step):
            prefetch(x, 0, at + AHEAD // x.itemsize)
            total += load_whole(x, 0, at)
        sums += cast(total, np.float64)
    while step > width:
        step >>= 1
        sums += rotated(sums, step)
    return sums


def _add_bands(rows: Rows, begin: int, end: int, c: int) -> tuple[Vector, int]:
    """As `_add_rows`, for any number of them, in float64."""
    x = rows.values
    sums = cast(cast(0, x), np.float64)
    count = 0
    if LANES == 16 and not (present(rows.ids) or present(rows.mask)) and 0 < x.shape[1] <= LANES // 2:
        side_by_side = 2 if x.shape[1] > 4 else 4 if x.shape[1] > 2 else LANES // x.shape[1]
        count = max(end - begin - 2, 0) & -side_by_side  # the last load reaches into two more rows at most
        sums = _add_packed(x, begin, begin + count, side_by_side)
    for top in range(begin + count, end, BAND):
        total, counted = _add_rows(rows, top, min(top + BAND, end), c)
        if counted == BAD:
            return sums, BAD
        sums += cast(total, np.float64)
        count += counted
    return sums, count


def _mend(i: int, rows: Rows, cut: Cut, roots: int, out: Pooled) -> None:
    """Take the sums of row i that are not finite again, in float64."""
    begin, end = rows_of(i, cut, out)
    for c in range(out.values.shape[1] if end - begin <= cut.longest and not lie_outside(begin, end, cut) else 0):
        if not math.isfinite(out.values[i, c]):
            total = 0.0
            count = 0
            for r in range(begin, end):
                row = source(rows, r)
                if row >= 0:
                    total += np.float64(rows.values[row, c]) * (rows.weights[r] if present(rows.weights) else 1)
                    count += 1
                    if math.isnan(total):
                        break
            if count:
                out.values[i, c] = total / divisor(float(count), roots, 1.0)


def add(start: int, stop: int, rows: Rows, cut: Cut, rule: Rule, out: Pooled) -> int:
    """Rows of one strip are pooled in one loop. Wider ones go a sequence at a time, so that it is read in order."""
    if misses_rows(cut):
        return 0
    width = out.values.shape[1]
    real = type_of(out.values)
    roots = 0 if present(out.owners) else rule.roots
    pad = cast(0 if present(out.owners) else rule.pad, out.values)
    first, last = results_of(start, stop, cut, out)
    together = max(last - first, 1) if width <= LANES else 1
    zeros = sum_of_parts(cast(0, out.values))  # until an infinity or a NaN turns them into NaN
    for group in range(first, last, together):
        for c in range(0, max(width, 1), LANES):
            for i in range(group, group + together):
                begin, end = rows_of(i, cut, out)
                if lie_outside(begin, end, cut):
                    return i
                if end - begin <= SHORT:
                    total, count = _add_rows(rows, begin, end, c)
                    pooled = cast(total, out.values)
                    if roots:
                        pooled /= divisor(real(count), roots, real(1))
                elif end - begin <= cut.longest:
                    sums, count = _add_bands(rows, begin, end, c)
                    pooled = cast(sums / divisor(float(count), roots, 1.0) if roots else sums, out.values)
                else:
                    continue
                if count > 0:
                    store_strip(out.values, i, c, pooled, last)
                    zeros = fma(sum_of_parts(pooled), 0, zeros)
                elif count == 0:
                    store_strip(out.values, i, c, pad, last)
                else:
                    return i
    for i in range(first, last if any_of(zeros != 0) else first):
        _mend(i, rows, cut, roots, out)
    return -1
