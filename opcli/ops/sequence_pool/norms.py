"""The kernels of `normalize`, for both devices. They add up in float64, so that no square overflows."""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, cast, fma, load, present, rank, store, team, total
from opcli.kernels.scalars import team_sum

LEAST_NORM = 1e-12


def _dot(a: Matrix, b: Matrix, s: int) -> float:
    sums = cast(cast(0, a), np.float64)
    for c in range(rank() * LANES, a.shape[1], team() * LANES):
        sums = fma(cast(load(a, s, c), np.float64), cast(load(b, s, c), np.float64), sums)
    return team_sum(total(sums))


def normalize(s: int, out: Matrix, norms: Matrix) -> None:
    norm = math.sqrt(_dot(out, out, s))
    for c in range(rank() * LANES, out.shape[1], team() * LANES):
        store(out, s, c, cast(load(out, s, c), np.float64) / (LEAST_NORM if norm < LEAST_NORM else norm))
    if present(norms) and rank() == 0:
        norms[s, 0] = norm


def before_norm(s: int, out: Matrix, norms: Matrix, dy: Matrix, slopes: Matrix) -> None:
    """The gradient of a row before it was normalized: what lies across the row, over its length."""
    is_short = norms[s, 0] < LEAST_NORM
    along = 0.0 if is_short else _dot(out, dy, s)
    for c in range(rank() * LANES, out.shape[1], team() * LANES):
        across = cast(load(dy, s, c), np.float64) - cast(load(out, s, c), np.float64) * along
        store(slopes, s, c, across / (LEAST_NORM if is_short else norms[s, 0]))
