"""The KL divergence between the softmaxes of two rows, on both devices.

Each row is measured from its largest entry: w = exp(t − top) for the target, v = exp(z − top) for the other, and
u = log(w / v). The divergence is Σw·u / Σw + log(Σv / Σw). For rows that nearly agree those two terms cancel, so the
excess Σ(v − w + w·u) is kept too. Its terms are never negative, and small ones come from a series in u.

A summary is (tops, bests, sums): the largest entry of each row and its class, the target's first, and
(Σw, Σv, Σw·u, the excess).
"""

import math
from typing import Any

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    cast,
    exp_nonpositive,
    fma,
    load,
    prefetch_vector,
    present,
    rank,
    team,
    total,
    type_of,
    where,
)
from opcli.kernels.scalars import team_sum
from opcli.kernels.softmax import PART, first_at, part_size, peak_between

NO_SUMMARY = (-math.inf, -math.inf), (0, 0), (0.0, 0.0, 0.0, 0.0)
SMALL = 0.25
SERIES = tuple((-1) ** k / math.factorial(k + 2) for k in range(12))
"""Of (exp(−u) − 1 + u) / u², for a SMALL u. float32 needs five terms."""
NO_PROBABILITY = -745.0  # the logarithm below which float64 has only 0


def _series(u: Vector, like: Matrix) -> Vector:
    terms = cast(SERIES[4], like)
    if type_of(like)(1) + type_of(like)(1e-10) != 1:
        terms = cast(SERIES[11], like)
        for k in range(10, 3, -1):
            terms = fma(terms, u, cast(SERIES[k], like))
    terms = fma(fma(terms, u, cast(SERIES[3], like)), u, cast(SERIES[2], like))
    return fma(fma(terms, u, cast(SERIES[1], like)), u, cast(SERIES[0], like))


def terms_of(log_w: Vector, log_v: Vector, like: Matrix) -> Any:
    """What some classes add to each of the four sums."""
    w = exp_nonpositive(log_w)
    v = exp_nonpositive(log_v)
    u = log_w - log_v
    is_impossible = (u == math.inf) & (log_w > NO_PROBABILITY)  # though w may have rounded to 0
    weighted = where(is_impossible, u, where(w > 0, w * u, 0))
    return w, v, weighted, where(abs(u) < SMALL, weighted * u * _series(u, like), v - w + weighted)


def _finite(top: float) -> float:
    """Where nothing is above −inf yet, any finite number serves as the top."""
    return top if top > -math.inf else 0.0


def _sums(z: Matrix, t: Matrix, i: int, begin: int, end: int, tops: Any) -> Any:
    target_top = cast(_finite(tops[0]), t)
    own_top = cast(_finite(tops[1]), z)
    targets = owns = logs = excess = cast(0, z)
    for c in range(begin + rank() * LANES, end, team() * LANES):
        prefetch_vector(t, i, c + PART)
        prefetch_vector(z, i, c + PART)
        terms = terms_of(load(t, i, c, -math.inf) - target_top, load(z, i, c, -math.inf) - own_top, z)
        targets += terms[0]
        owns += terms[1]
        logs += terms[2]
        excess += terms[3]
    return team_sum(total(targets)), team_sum(total(owns)), team_sum(total(logs)), team_sum(total(excess))


def _moved(sums: Any, tops: Any, new_tops: Any) -> Any:
    """The same sums, measured from higher tops."""
    targets, owns, logs, excess = sums
    target_drop = tops[0] - new_tops[0] if new_tops[0] > tops[0] else 0.0
    own_drop = tops[1] - new_tops[1] if new_tops[1] > tops[1] else 0.0
    shift = target_drop - own_drop  # of each u
    factor = math.exp(target_drop)
    new_owns = owns * math.exp(own_drop)
    new_logs = factor * (logs + shift * targets) if factor * targets > 0 else 0.0
    if abs(shift) < SMALL and abs(logs) < targets:
        change = math.expm1(-shift)
        new_excess = factor * (excess + change * (excess - logs) + (change + shift) * targets)
    else:
        new_excess = new_owns - factor * targets + new_logs
    return factor * targets, new_owns, new_logs, new_excess


def summarised(z: Matrix, t: Matrix, i: int, first: int, summary: Any) -> Any:
    """`summary` with row i of both added, whose first column is the class `first`."""
    tops, bests, sums = summary
    for begin in range(0, z.shape[1], part_size()):
        end = min(begin + part_size(), z.shape[1])
        target_peak = peak_between(t, i, begin, end)
        own_peak = peak_between(z, i, begin, end)
        if target_peak > tops[0] or own_peak > tops[1]:
            bests = (
                first + first_at(t, i, begin, end, target_peak) if target_peak > tops[0] else bests[0],
                first + first_at(z, i, begin, end, own_peak) if own_peak > tops[1] else bests[1],
            )
            new_tops = max(tops[0], target_peak + 0.0), max(tops[1], own_peak + 0.0)
            sums = _moved(sums, tops, new_tops) if first + begin else sums
            tops = new_tops
        more = _sums(z, t, i, begin, end, tops)
        sums = sums[0] + more[0], sums[1] + more[1], sums[2] + more[2], sums[3] + more[3]
    return tops, bests, sums


def write_divergence(i: int, summary: Any, counts: bool, loss: Matrix, same_top: Matrix) -> None:
    """Either result may be None. A row without a softmax has no largest class, and so not the same."""
    _, bests, (targets, owns, logs, excess) = summary
    value = 0.0
    if counts and abs(logs) < targets and abs(owns - targets) < targets * SMALL:
        gap = (excess - logs) / targets  # Σv / Σw − 1, with all its digits
        value = excess / targets + (math.log1p(gap) - gap)
    elif counts:
        value = logs / targets + math.log(owns / targets)
    if present(loss):
        loss[i, 0] = 0.0 if value < 0 else value
    if present(same_top):
        same_top[i, 0] = counts and bests[0] == bests[1] and targets > 0 and owns > 0


def slopes_at(logits: Vector, t: Matrix, i: int, c: int, summary: Any, dy: float) -> Vector:
    """(q − p)·dy at these logits. It is exactly 0 for equal rows."""
    tops, _, sums = summary
    w = exp_nonpositive(load(t, i, c, -math.inf) - tops[0])
    return (exp_nonpositive(logits - tops[1]) * (sums[0] / sums[1]) - w) * (dy / sums[0])
