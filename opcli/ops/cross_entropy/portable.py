"""cross-entropy on both devices. With hard labels each row costs one cache miss, so the CPU prefetches far ahead."""

import math

from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    any_of,
    cast,
    for_sums,
    load,
    log,
    prefetch,
    present,
    rank,
    store,
    team,
    total,
    type_of,
    where,
)
from opcli.kernels.scalars import team_sum, tol, tol_vector
from opcli.kernels.targets import Targets, counts
from opcli.ops.cross_entropy import MOST_PROBABLE
from opcli.ops.job import Block, Pass

AHEAD = 48  # rows


def is_bad(i: int, x: Matrix, targets: Targets, strict: bool) -> bool:
    """Whether a row that counts has a bad label, or no probability at its label."""
    if i + AHEAD < len(x):
        prefetch(x, i + AHEAD, targets.labels[i + AHEAD, 0])
    label = targets.labels[i, 0]
    real = type_of(x)
    return label < 0 or label >= x.shape[1] or (strict and (x[i, label] < real(0) or x[i, label] > real(MOST_PROBABLE)))


def forward(i: int, x: Matrix, targets: Targets, strict: bool, y: Matrix) -> bool:
    if targets.labels[i, 0] == targets.ignored:
        y[i, 0] = 0
    elif is_bad(i, x, targets, strict):
        return True
    else:
        y[i, 0] = type_of(y)(0) - tol(math.log(x[i, targets.labels[i, 0]]), y)
    return False


def gradient(i: int, x: Matrix, targets: Targets, strict: bool, dy: Matrix, dx: Matrix) -> bool:
    label = targets.labels[i, 0]
    if label != targets.ignored:
        if is_bad(i, x, targets, strict):
            return True
        if dy[i, 0] != type_of(dy)(0):
            dx[i, label] = -tol(dy[i, 0] / x[i, label], dx)
    return False


def match(i: int, x: Matrix, targets: Targets, strict: bool, out: Matrix) -> bool:
    if targets.labels[i, 0] == targets.ignored:
        out[i, 0] = 0
    elif is_bad(i, x, targets, strict):
        return True
    else:
        out[i, 0] = x[i, targets.labels[i, 0]]
    return False


def soft(i: int, x: Matrix, weights: Matrix, targets: Targets, strict: bool, dy: Matrix, out: Matrix) -> bool:
    """`out` is the loss, or with `dy` the gradient."""
    live = counts(targets, i)
    bad = False
    loss = for_sums(cast(0, x))
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        p, weight = (load(x, i, c, 1), load(weights, i, c)) if live else (cast(1, x), cast(0, x))
        bad |= any_of(weight < 0) or (strict and any_of((p < 0) | (p > MOST_PROBABLE)))
        if present(dy):
            pull = weight * (dy[i, 0] if live else 0)
            store(out, i, c, where(pull == 0, 0, -tol_vector(pull / p)))
        else:
            loss -= for_sums(weight * tol_vector(log(p)))
    if not present(dy):
        value = team_sum(total(loss))
        if rank() == 0:
            out[i, 0] = value
    return bad


class Forward(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        x = block["X"]
        strict = not self.plan.compat
        if self.plan.attrs["soft_label"]:
            args = x, block["Label"], block.targets, strict, None, block["Y"]
            return self.launcher.run_rows(soft, len(x), (x, block["Label"]), *args)
        self.launcher.run(forward, len(x), 128, x, block.targets, strict, block["Y"])


class Match(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        x = block["X"]
        self.launcher.run(match, len(x), 128, x, block.targets, not self.plan.compat, block["MatchX"])


class Gradient(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        x = block["X"]
        dx = block["X@GRAD"]
        strict = not self.plan.compat
        if self.plan.attrs["soft_label"]:
            args = x, block["Label"], block.targets, strict, block["Y@GRAD"], dx
            return self.launcher.run_rows(soft, len(x), (x, block["Label"], dx), *args)
        self.launcher.run(
            gradient, len(x), 128 + dx.shape[1] * dx.itemsize, x, block.targets, strict, block["Y@GRAD"], dx
        )
