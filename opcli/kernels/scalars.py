"""Small functions that kernels on both devices share."""

import math
from typing import Any

from opcli.kernels import HUGE
from opcli.kernels.primitives import Matrix, Vector, exchange, rank, team, type_of, where


def tol(value: Any, like: Matrix) -> Any:
    """±1e20 in place of an infinity, in the type of `like`."""
    real = type_of(like)
    return (real(HUGE) if value > real(0) else real(-HUGE)) if math.isinf(value) else real(value)


def tol_vector(values: Vector) -> Vector:
    return where(values == math.inf, HUGE, where(values == -math.inf, -HUGE, values))


def team_sum(value: Any) -> Any:
    """Every thread of the team gets the same bits."""
    distance = team() >> 1
    while distance:
        value += exchange(value, rank() ^ distance)
        distance >>= 1
    return value


def team_prefix(value: int) -> tuple[int, int]:
    """The sum over the lower ranks, and that over the whole team."""
    reached = value
    distance = 1
    while distance < team():
        below = exchange(reached, max(rank() - distance, 0))
        reached += below if rank() >= distance else 0
        distance <<= 1
    return reached - value, exchange(reached, team() - 1)


def team_max(value: Any) -> Any:
    distance = team() >> 1
    while distance:
        other = exchange(value, rank() ^ distance)
        value = other if other > value else value
        distance >>= 1
    return value


def last_at_most(values: Matrix, count: int, wanted: int) -> int:
    """In the first `count` of ascending `values`, the last position whose value is at most `wanted`, or 0."""
    low = 0
    high = count
    while high - low > 1:
        middle = (low + high) >> 1
        if values[middle] <= wanted:
            low = middle
        else:
            high = middle
    return low
