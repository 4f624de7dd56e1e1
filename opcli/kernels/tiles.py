"""What the CPU's kernels keep close at hand: a strip of a row in registers, or a tile of short rows in scratch."""

import math
from functools import lru_cache
from typing import Any

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, Vector, cast, fma, hidden, load, load_whole, prefetch, totals, where
from opcli.kernels.processor import has_feature

STRIPS = *range(LANES, 8 * LANES, LANES), *range(8 * LANES, 25 * LANES, 2 * LANES)
"""The lanes that a kernel on strips may be compiled for."""


@lru_cache(256)
def strip_lanes(width: int, lane_bytes: int) -> int:
    """The lanes that cover a row in the fewest strips, if each lane takes so many bytes of the registers."""
    room = 24 * 64 if has_feature("avx512f") else 12 * 32
    allowed = [lanes for lanes in STRIPS if lanes * lane_bytes <= room or lanes <= 2 * LANES]
    strips = max(-(-width // allowed[-1]), 1)
    return next(lanes for lanes in allowed if lanes * strips >= width)


def add_up_rows(tile: Matrix, count: int, sums: Matrix) -> None:
    """The sums of the first `count` rows, four at a time. So the tile's rows must be a multiple of four."""
    last = max(tile.shape[1] - 1, 0) & -LANES
    for k in range(0, count, 4):
        s0, s1, s2, s3 = load(tile, k, last), load(tile, k + 1, last), load(tile, k + 2, last), load(tile, k + 3, last)
        c = 0
        while c < last:
            s0, s1 = s0 + load_whole(tile, k, c), s1 + load_whole(tile, k + 1, c)
            s2, s3 = s2 + load_whole(tile, k + 2, c), s3 + load_whole(tile, k + 3, c)
            c = hidden(c + LANES)
        sums[k], sums[k + 1], sums[k + 2], sums[k + 3] = totals(s0, s1, s2, s3)


def four_products(x: Matrix, i: int, w: Matrix, rows: tuple[int, int, int, int]) -> Any:
    """The products of row i of `x` with four rows of `w`, in one pass over it."""
    r0, r1, r2, r3 = rows
    last = max(x.shape[1] - 1, 0) & -LANES
    ending = load(x, i, last)
    s0, s1 = load(w, r0, last) * ending, load(w, r1, last) * ending
    s2, s3 = load(w, r2, last) * ending, load(w, r3, last) * ending
    c = 0
    while c < last:
        row = load_whole(x, i, c)
        s0, s1 = fma(load_whole(w, r0, c), row, s0), fma(load_whole(w, r1, c), row, s1)
        s2, s3 = fma(load_whole(w, r2, c), row, s2), fma(load_whole(w, r3, c), row, s3)
        c = hidden(c + LANES)
    return totals(s0, s1, s2, s3)


def turn_rows(x: Matrix, top: int, count: int, tile: Matrix) -> None:
    """Up to LANES short rows as the columns of a tile, so that each has a lane. Further lanes repeat the last."""
    for k in range(LANES):
        row = top + min(k, count - 1)
        c = 0
        while c < x.shape[1]:
            tile[c, k] = x[row, c]
            c = hidden(c + 1)
        prefetch(x, row + 4 * LANES, 0)


def lane_maxima(tile: Matrix, count: int) -> tuple[Vector, Vector]:
    """The largest in each lane of the first `count` rows, and its first row. With only −inf, they are 0 and −1."""
    top = cast(-math.inf, tile)
    best = cast(-1, tile)
    for c in range(count):
        value = load_whole(tile, c, 0)
        best = where(value > top, c, best)
        top = where(value > top, value, top)
    return where(best < 0, 0, top), best
