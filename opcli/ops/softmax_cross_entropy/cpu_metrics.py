"""The loss and its metrics for short rows on the CPU, with a lane for each row. See `kernels/ranking.py`."""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, cast, exp_nonpositive, load_whole, log1p, present, store_first, where
from opcli.kernels.ranking import Metrics
from opcli.kernels.targets import BAD, Targets, counted_labels
from opcli.kernels.tiles import lane_maxima, turn_rows

MOST_CLASSES = 96


def short_rows(start: int, stop: int, x: Matrix, targets: Targets, loss: Matrix, metrics: Metrics, tile: Matrix) -> int:
    """`tile` has a row for each class, and then one for the labels and one for their logits."""
    classes = x.shape[1]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        turn_rows(x, first, count, tile)
        for k in range(LANES):
            i = first + min(k, count - 1)
            counted = counted_labels(targets, i, classes)
            if counted == BAD:
                return i
            tile[classes, k] = targets.labels[i] if counted else -1
            tile[classes + 1, k] = x[i, targets.labels[i] if counted else 0]
        labels = load_whole(tile, classes, 0)
        own = load_whole(tile, classes + 1, 0)
        top, best = lane_maxima(tile, classes)
        rest = moment = before = cast(0, tile)
        for c in range(classes):
            value = load_whole(tile, c, 0)
            terms = where(best == c, 0, exp_nonpositive(value - top))
            rest += terms
            moment = where(terms > 0, moment + terms * (value - top), moment)
            before = where((value > own) | ((value == own) & (labels > c)), before + 1, before)
        top = where(best < 0, -math.inf, top)
        log_sum = log1p(rest)
        has_order = (labels >= 0) & (best >= 0) & (rest == rest)
        store_first(loss, 0, first, where(labels < 0, 0, top - own + log_sum), count)
        if present(metrics.prediction):
            store_first(metrics.prediction, 0, first, cast(where(has_order, best, -1), np.int64), count)
        if present(metrics.rank):
            store_first(metrics.rank, 0, first, cast(where(has_order, before, -1), np.int64), count)
        if present(metrics.entropy):
            entropy = where(has_order, log_sum - moment / (rest + 1), math.nan)
            store_first(metrics.entropy, 0, first, where(labels < 0, 0, entropy), count)
        if present(metrics.log_sum_exp):
            store_first(metrics.log_sum_exp, 0, first, where(labels < 0, 0, top + log_sum), count)
    return -1
