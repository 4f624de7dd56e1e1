"""softmax-cross-entropy on both devices."""

import math
from typing import Any, NamedTuple

from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    any_of,
    cast,
    exchange,
    exp_nonpositive,
    for_sums,
    lane,
    load,
    positions,
    rank,
    store,
    team,
    total,
    where,
)
from opcli.kernels.ranking import NO_TALLY, Metrics, tallied, write_metrics
from opcli.kernels.scalars import team_sum
from opcli.kernels.softmax import (
    Slopes,
    clear,
    mean_of,
    peak_between,
    run_softmax,
    scaled_softmax,
    softmax_gradient,
    softmax_loss,
    summary,
)
from opcli.kernels.targets import BAD, Targets, counted_labels, counts
from opcli.ops.job import Block, Pass
from opcli.ops.metrics import BY_ROW, has_metrics
from opcli.ops.softmax_cross_entropy import PADDLES_DEPTH


class Soft(NamedTuple):
    weights: Matrix
    kept: float
    """The share of each weight that smoothing leaves."""
    added: float

    @classmethod
    def of(cls, weights: Any, smoothing: float) -> "Soft":
        return cls(weights, 1.0 - smoothing, smoothing / max(weights.shape[1], 1))


def _in_every_lane(value: float, like: Matrix) -> Vector:
    """It goes through `exchange`, as a GPU's compiler would else convert it from float64 anew at each use."""
    ones = for_sums(cast(1, like))
    return ones * exchange(lane(ones * value, 0), 0)


def _weights(weights: Matrix, i: int, c: int, kept: Vector, added: Vector) -> Vector:
    """Past the end of the row they are 0."""
    given = for_sums(load(weights, i, c))
    return where(positions(weights) < min(weights.shape[1] - c, LANES), given * kept + added, given)


def soft_loss(i: int, x: Matrix, soft: Soft, targets: Targets, loss: Matrix) -> bool:
    value = 0.0
    bad = False
    if counts(targets, i):
        top, rest = summary(x, i)
        terms = for_sums(cast(0, x))
        kept, added = _in_every_lane(soft.kept, x), _in_every_lane(soft.added, x)
        log_sum = math.log1p(rest)
        for c in range(rank() * LANES, x.shape[1], team() * LANES):
            bad |= any_of(load(soft.weights, i, c) < 0)
            weight = _weights(soft.weights, i, c, kept, added)
            below = top - for_sums(load(x, i, c))
            terms += where(weight == 0, 0, weight * (below + log_sum))
        value = team_sum(total(terms))
    if rank() == 0:
        loss[i, 0] = value
    return bad


def soft_gradient(i: int, x: Matrix, soft: Soft, targets: Targets, compat: bool, dy: Matrix, dx: Matrix) -> bool:
    """Paddle takes it for granted that a row's weights add up to 1."""
    if not counts(targets, i):
        clear(dx, i)
        return False
    top, rest = summary(x, i)
    kept, added = _in_every_lane(soft.kept, x), _in_every_lane(soft.added, x)
    sums = for_sums(cast(0, x))
    bad = False
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        bad |= any_of(load(soft.weights, i, c) < 0)
        sums += _weights(soft.weights, i, c, kept, added)
    mass = _in_every_lane(1.0 if compat else team_sum(total(sums)), x)
    scale = _in_every_lane(dy[i, 0] / (1.0 + rest), x)
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        # softmax·mass − weight, in an order that does not cancel where both are nearly 1
        weight = _weights(soft.weights, i, c, kept, added)
        share = for_sums(exp_nonpositive(load(x, i, c, top) - top)) * mass
        store(dx, i, c, (share - weight - weight * rest) * scale)
    return bad


def smoothed_loss(i: int, x: Matrix, targets: Targets, smoothing: float, loss: Matrix) -> bool:
    count = counted_labels(targets, i, x.shape[1])
    value = 0.0
    if count > 0:
        top, rest = summary(x, i)
        for t in range(targets.labels.shape[1]):
            if targets.labels[i, t] != targets.ignored:
                value += top - x[i, targets.labels[i, t]]
        value = (1 - smoothing) * value / count + smoothing * (top - mean_of(x, i)) + math.log1p(rest)
    if rank() == 0:
        loss[i, 0] = value
    return count == BAD


def loss_and_metrics(i: int, x: Matrix, targets: Targets, loss: Matrix, metrics: Metrics) -> bool:
    count = counted_labels(targets, i, x.shape[1])
    label = targets.labels[i, 0] + 0 if count > 0 else -1
    tally = tallied(x, i, 0, label, x[i, label], NO_TALLY) if count > 0 else NO_TALLY
    if rank() == 0:
        loss[i, 0] = tally[0] - x[i, label] + math.log1p(tally[1]) if count > 0 else 0.0
        write_metrics(i, tally, label, metrics)
    return count == BAD


def floor_row(i: int, x: Matrix, out: Matrix) -> None:
    """Each logit less its row's largest, and no lower than Paddle lets it be."""
    top = peak_between(x, i, 0, x.shape[1])
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        below = load(x, i, c) - top
        store(out, i, c, where(below < -PADDLES_DEPTH, -PADDLES_DEPTH, below))


def softmax_row(i: int, x: Matrix, out: Matrix) -> None:
    top, rest = summary(x, i)
    scaled_softmax(x, i, top, 1 / (1 + rest), 0.0, out)


class OnLogits(Pass[Launcher]):
    def logits(self, block: Block) -> Any:
        """The block's logits, or under compat those that Paddle computes with."""
        x = block["Logits"]
        if not self.plan.compat:
            return x
        floored = self.launcher.empty(x.shape, self.plan.dtype)
        run_softmax(self.launcher, floor_row, (x, floored), x, floored)
        return floored


class Softmax(OnLogits):
    def __call__(self, block: Block) -> None:
        x = self.logits(block)
        run_softmax(self.launcher, softmax_row, (x, block["Softmax"]), x, block["Softmax"], peeled=True)


class Forward(OnLogits):
    def with_metrics(self, block: Block, metrics: Metrics) -> None:
        x = block["Logits"]
        run_softmax(self.launcher, loss_and_metrics, (x,), x, block.targets, block["Loss"], metrics)

    def __call__(self, block: Block) -> None:
        x = self.logits(block)
        loss = block["Loss"]
        smoothing = self.plan.attrs["label_smoothing"]
        if self.plan.kept[has_metrics]:
            self.with_metrics(block, Metrics(*map(block.get, BY_ROW)))  # any other loss then replaces its plain one
        if self.plan.attrs["soft_label"]:
            soft = Soft.of(block["Label"], smoothing)
            run_softmax(self.launcher, soft_loss, (x, soft.weights), x, soft, block.targets, loss)
        elif smoothing:
            run_softmax(self.launcher, smoothed_loss, (x,), x, block.targets, smoothing, loss)
        elif self.plan.compat or not self.plan.kept[has_metrics]:
            run_softmax(self.launcher, softmax_loss, (x,), x, block.targets, loss, peeled=True)


class Gradient(OnLogits):
    def with_hard_labels(self, x: Any, block: Block, slopes: Slopes) -> None:
        run_softmax(self.launcher, softmax_gradient, (x, slopes.dx), x, block.targets, slopes, peeled=True)

    def __call__(self, block: Block) -> None:
        x = self.logits(block)
        label = block["Label"]
        dy = block["Loss@GRAD"]
        dx = block["Logits@GRAD"]
        smoothing = self.plan.attrs["label_smoothing"]
        if self.plan.attrs["soft_label"]:
            args = x, Soft.of(label, smoothing), block.targets, self.plan.compat, dy, dx
            return run_softmax(self.launcher, soft_gradient, (x, label, dx), *args)
        self.with_hard_labels(x, block, Slopes(dy, self.launcher.empty(label.shape, self.plan.dtype), dx, smoothing))
