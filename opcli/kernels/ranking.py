"""A row's softmax, its entropy, its largest class and the rank of its label, in one sweep, on both devices.

A tally is (top, rest, moment, best, before). `top` and `rest` are as in `softmax.py`, and `moment` is the sum of
(v − top)·exp(v − top). `best` is the first class that holds `top`, and `before` counts those ahead of the label.
"""

import math
from typing import Any, NamedTuple

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    cast,
    exp_nonpositive,
    load,
    positions,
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

NO_TALLY = -math.inf, 0.0, 0.0, 0, 0


class Metrics(NamedTuple):
    """Columns, each of which may be None."""

    prediction: Matrix
    rank: Matrix
    entropy: Matrix
    log_sum_exp: Matrix


def _sums(x: Matrix, i: int, part: tuple[int, int], top: Any, best: int, label: int, own: Any) -> Any:
    """A part's share in `rest`, `moment` and `before`. `best` and `label` are columns, which may lie outside it."""
    begin, end = part
    rest = moment = before = cast(0, x)
    columns = cast(positions(x) + rank() * LANES, x)  # from `begin` on
    best_column = type_of(x)(best - begin)
    label_column = type_of(x)(label - begin)
    for c in range(begin + rank() * LANES, end, team() * LANES):
        prefetch_vector(x, i, c + PART)
        value = load(x, i, c, -math.inf)
        terms = where(columns == best_column, 0, exp_nonpositive(value - top))
        rest += terms
        moment = where(terms > 0, moment + terms * (value - top), moment)
        before = where((value > own) | ((value == own) & (columns < label_column)), before + 1, before)
        columns += team() * LANES
    return team_sum(total(rest)), team_sum(total(moment)), team_sum(int(total(before)))


def tallied(x: Matrix, i: int, first: int, label: int, own: Any, tally: Any) -> Any:
    """`tally` with a row added, whose first column is the class `first`. `own` is the label's logit."""
    top, rest, moment, best, before = tally
    real = type_of(x)
    for begin in range(0, x.shape[1], part_size()):
        end = min(begin + part_size(), x.shape[1])
        peak = peak_between(x, i, begin, end)
        if peak > top:
            if top > -math.inf:
                factor = math.exp(top - peak)
                moment = (moment + (top - peak) * (rest + 1)) * factor if factor else 0.0
                rest = (rest + 1) * factor
            top = peak
            best = first + first_at(x, i, begin, end, peak)
        # Where nothing is above −inf yet, any finite number serves as the top.
        finite_top = real(top) if top > -math.inf else real(0)
        left_out = best - first if top > -math.inf else -1
        sums = _sums(x, i, (begin, end), finite_top, left_out, min(label - first, end), real(own))
        rest += sums[0]
        moment += sums[1]
        before += sums[2]
    return top, rest, moment, best, before


def write_metrics(i: int, tally: Any, label: int, metrics: Metrics) -> None:
    """A `label` of −1 stands for a row that does not count. One without a softmax has no prediction or rank."""
    top, rest, moment, best, before = tally
    has_order = label >= 0 and rest == rest and top > -math.inf
    if present(metrics.prediction):
        metrics.prediction[i, 0] = best if has_order else -1
    if present(metrics.rank):
        metrics.rank[i, 0] = -1 if not has_order else 0 if best == label else max(before, 1)
    if present(metrics.entropy):
        entropy = math.log1p(rest) - moment / (1 + rest) if has_order else math.nan
        metrics.entropy[i, 0] = entropy if label >= 0 else 0.0
    if present(metrics.log_sum_exp):
        metrics.log_sum_exp[i, 0] = top + math.log1p(rest) if label >= 0 else 0.0
