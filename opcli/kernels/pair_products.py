"""X·Wᵀ for bfloat16 factors, on a processor that multiplies pairs of them at twice the rate of float32.

The product of two entries is exact in float32, in which they are added up. So nothing is rounded that BLAS would not
round, except that subnormal numbers count as 0. A pair travels as one int32.
"""

from functools import cache
from typing import Any

import numpy as np

from opcli.host import Array, DType, is_bfloat16
from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    add_pair_products,
    cast,
    hidden,
    load_strip,
    prefetch,
    store_strip,
    turn_square,
)
from opcli.kernels.processor import has_feature
from opcli.kernels.signature import scratch

STRIP = 64  # columns of the result. Their sums for ROWS rows, and the factors, fit the 32 registers.
ROWS = 5
SQUARE = 16
DEPTH = 128  # pairs that are added up in one chain, whose error grows with its length
MOST_ROWS = 1024  # of an item


@cache
def _is_quicker() -> bool:
    """The gain is measured on AMD alone, so Intel's processors with AMX keep to BLAS."""
    return has_feature("avx512bf16") and not has_feature("amx-bf16")


def can_multiply(launcher: Launcher, x: DType, w: DType, width: int) -> bool:
    has_pairs = is_bfloat16(x) and is_bfloat16(w) and width > 0 and width % 2 == 0
    return has_pairs and launcher.module == "cpu" and _is_quicker()


def _turn(w: Matrix, first: int, turned: Matrix) -> None:
    """The rows of `w` from `first` on become columns."""
    whole = w.shape[1] - w.shape[1] % SQUARE
    for k in range(0, LANES, SQUARE):
        for p in range(0, whole, SQUARE):
            for row in range(first + k, first + k + SQUARE):
                prefetch(w, row, p + 4 * SQUARE)
            turn_square(w, first + k, p, turned, p, k)
    for k in range(LANES):
        for p in range(whole, w.shape[1]):
            turned[p, k] = w[first + k, p]


def _add_to(totals: Matrix, k: int, sums: Vector, begin: int) -> None:
    store_strip(totals, k, 0, load_strip(totals, k, 0) + sums if begin else sums, ROWS)


def _add_partial_sums(x: Matrix, rows: Any, turned: Matrix, begin: int, totals: Matrix) -> None:
    """For each of ROWS rows, those of the DEPTH pairs from `begin` on."""
    s0 = s1 = s2 = s3 = s4 = cast(0, totals)
    p = begin
    while p < min(begin + DEPTH, x.shape[1]):
        pairs = load_strip(turned, p, 0)
        s0, s1 = add_pair_products(pairs, x[rows[0], p], s0), add_pair_products(pairs, x[rows[1], p], s1)
        s2, s3 = add_pair_products(pairs, x[rows[2], p], s2), add_pair_products(pairs, x[rows[3], p], s3)
        s4 = add_pair_products(pairs, x[rows[4], p], s4)
        p = hidden(p + 1)
    _add_to(totals, 0, s0, begin)
    _add_to(totals, 1, s1, begin)
    _add_to(totals, 2, s2, begin)
    _add_to(totals, 3, s3, begin)
    _add_to(totals, 4, s4, begin)


def multiply(item: int, x: Matrix, w: Matrix, z: Matrix, turned: Matrix, totals: Matrix) -> None:
    """Over ranges of rows, and within those over strips of columns. The last strip moves back."""
    strips = -(-len(w) // LANES)
    column = item % strips * LANES
    top = item // strips * MOST_ROWS
    last = min(top + MOST_ROWS, len(x)) - 1
    _turn(w, min(column, len(w) - LANES), turned)
    for i in range(top, last + 1, ROWS):
        rows = i, min(i + 1, last), min(i + 2, last), min(i + 3, last), min(i + 4, last)
        for begin in range(0, x.shape[1], DEPTH):
            _add_partial_sums(x, rows, turned, begin, totals)
        for k in range(min(ROWS, last + 1 - i)):
            store_strip(z, i + k, column, load_strip(totals, k, 0), last + 1)


def logits(cpu: Launcher, x: Array, w: Array) -> Array:
    """`w` must have at least STRIP rows."""
    z = cpu.empty((len(x), len(w)), np.float32)
    items = -(-len(w) // STRIP) * -(-len(x) // MOST_ROWS)
    work = (min(len(x), MOST_ROWS) + 32) * x.shape[1] * 8
    room = scratch(x.shape[1] // 2, STRIP, np.int32), scratch(ROWS, STRIP, np.float32)
    cpu.run(multiply, items, work, x.view(np.int32), w.view(np.int32), z, *room, lanes=STRIP)
    return z
