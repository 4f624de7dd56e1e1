"""kl-divergence on the CPU, where short rows get a lane each."""

from typing import Any

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.divergence import SMALL, terms_of
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Vector, cast, load_whole, log, log1p, present, store_first, where
from opcli.kernels.signature import scratch
from opcli.kernels.targets import Targets, counts
from opcli.kernels.tiles import lane_maxima, turn_rows
from opcli.ops.job import Block
from opcli.ops.kl_divergence import portable
from opcli.ops.kl_divergence.portable import Gradient

__all__ = ["Forward", "Gradient"]
MOST_CLASSES = 60


def _divergences(targets: Vector, owns: Vector, logs: Vector, excess: Vector) -> Vector:
    """As in `write_divergence`. The sums are in float64."""
    is_close = (abs(logs) < targets) & (abs(owns - targets) < targets * SMALL)
    gap = where(is_close, excess - logs, 0) / targets
    values = where(is_close, excess / targets + (log1p(gap) - gap), logs / targets + log(owns / targets))
    return where(values < 0, 0, values)


def short_rows(start: int, stop: int, logits: Any, targets: Targets, results: Any, tiles: Any) -> int:
    """Each of `logits` and `tiles` is a pair, with the target's last. The first tile has a row for what counts, too."""
    z, t = tiles
    loss, same_top = results
    classes = len(t)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        turn_rows(logits[0], first, count, z)
        turn_rows(logits[1], first, count, t)
        for k in range(LANES):
            z[classes, k] = 1 if counts(targets, first + min(k, count - 1)) else 0
        own_top, own_best = lane_maxima(z, classes)
        target_top, target_best = lane_maxima(t, classes)
        weights = owns = logs = excess = cast(0, z)
        for c in range(classes):
            terms = terms_of(load_whole(t, c, 0) - target_top, load_whole(z, c, 0) - own_top, z)
            weights += terms[0]
            owns += terms[1]
            logs += terms[2]
            excess += terms[3]
        is_live = load_whole(z, classes, 0) != 0
        values = _divergences(
            cast(weights, np.float64), cast(owns, np.float64), cast(logs, np.float64), cast(excess, np.float64)
        )
        store_first(loss, 0, first, where(is_live, values, 0), count)
        if present(same_top):
            is_same = is_live & (own_best == target_best) & (weights > 0) & (owns > 0)
            store_first(same_top, 0, first, cast(is_same, np.int64), count)
    return -1


class Forward(portable.Forward):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        if (classes := self.plan["K"]) > MOST_CLASSES:
            return super().__call__(block)
        tiles = scratch(classes + 1, LANES, self.plan.dtype), scratch(classes, LANES, self.plan.dtype)
        args = (block["Logits"], block["TargetLogits"]), block.targets, (block["Loss"], block.get("SameTop")), tiles
        self.launcher.run(short_rows, len(block.rows), 256 + 64 * classes, *args)
