"""softmax-cross-entropy on both devices."""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, cast, exp_nonpositive, load, rank, store, team, total, where
from opcli.kernels.scalars import team_sum
from opcli.kernels.softmax import clear, run_softmax, softmax_gradient, softmax_loss, summary
from opcli.kernels.targets import Targets, counts
from opcli.ops.job import Block, Pass


def soft_loss(i: int, x: Matrix, weights: Matrix, targets: Targets, loss: Matrix) -> None:
    value = 0.0
    if counts(targets, i):
        top, rest = summary(x, i)
        terms = cast(cast(0, x), np.float64)
        log_sum = math.log1p(rest)
        for c in range(rank() * LANES, x.shape[1], team() * LANES):
            weight = cast(load(weights, i, c), np.float64)
            below = top - cast(load(x, i, c), np.float64)
            terms += where(weight == 0, 0, weight * (below + log_sum))
        value = team_sum(total(terms))
    if rank() == 0:
        loss[i, 0] = value


def soft_gradient(i: int, x: Matrix, weights: Matrix, targets: Targets, compat: bool, dy: Matrix, dx: Matrix) -> None:
    """Paddle takes it for granted that a row's weights add up to 1."""
    if not counts(targets, i):
        clear(dx, i)
        return
    top, rest = summary(x, i)
    sums = cast(cast(0, x), np.float64)
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        sums += cast(load(weights, i, c), np.float64)
    mass = 1.0 if compat else team_sum(total(sums))
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        # softmax·mass − weight, in an order that does not cancel where both are nearly 1
        weight = cast(load(weights, i, c), np.float64)
        share = cast(exp_nonpositive(load(x, i, c, top) - top), np.float64) * mass
        store(dx, i, c, (share - weight - weight * rest) * (dy[i, 0] / (1.0 + rest)))


class Forward(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        x = block["Logits"]
        loss = block["Loss"]
        if self.plan.attrs["soft_label"]:
            return run_softmax(self.launcher, soft_loss, (x, block["Label"]), x, block["Label"], block.targets, loss)
        run_softmax(self.launcher, softmax_loss, (x,), x, block.targets, loss, peeled=True)


class Gradient(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        x = block["Logits"]
        label = block["Label"]
        dy = block["Loss@GRAD"]
        dx = block["Logits@GRAD"]
        if self.plan.attrs["soft_label"]:
            args = x, label, block.targets, self.plan.compat, dy, dx
            return run_softmax(self.launcher, soft_gradient, (x, label, dx), *args)
        at_labels = self.launcher.empty(label.shape, dx.dtype)
        run_softmax(self.launcher, softmax_gradient, (x, dx), x, block.targets, dy, at_labels, dx, True, peeled=True)
