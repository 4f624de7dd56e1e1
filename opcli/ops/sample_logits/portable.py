"""sample-logits with a team for each row, which is how the GPU runs it. Only the sampled logits are read."""

import math
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import HUGE
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, atomic_add, present, rank, team, type_of
from opcli.kernels.sampler import Drawn, as_columns, draw, expected_counts
from opcli.kernels.scalars import tol
from opcli.kernels.tables import gather
from opcli.ops.job import Block, Pass
from opcli.ops.sampling import sample_of


class Results(NamedTuple):
    """All but `logits` may be None."""

    samples: Matrix
    probabilities: Matrix
    logits: Matrix
    labels: Matrix


class Classes(NamedTuple):
    """A row's classes are its `own`, and then those in the further columns of the one row `shared`."""

    own: Matrix
    shared: Matrix
    labels: Matrix
    """If given, `own` must begin with them."""


def class_at(classes: Classes, i: int, j: int, count: int) -> int:
    """The class in column j, or −1 if it is bad."""
    found = classes.own[i, j] if j < classes.own.shape[1] else classes.shared[0, j]
    differs = j < classes.labels.shape[1] and found != classes.labels[i, j]
    return -1 if found < 0 or found >= count or differs else found


def record(out: Results, i: int, j: int, found: int, q: Any) -> None:
    """Write a column's class, its Q and its place among the labels, as far as they are wanted."""
    if present(out.samples):
        out.samples[i, j] = found
    if present(out.probabilities):
        out.probabilities[i, j] = q
    if j < out.labels.shape[1]:
        out.labels[i, j] = j


def sample(
    i: int, logits: Matrix, classes: Classes, own_q: Matrix, listed: Drawn, remove_hits: bool, out: Results
) -> bool:
    real = type_of(out.logits)
    true = classes.labels.shape[1]
    bad = False
    for j in range(rank(), out.logits.shape[1], team()):
        found = class_at(classes, i, j, logits.shape[1])
        is_own = j < classes.own.shape[1]
        q = own_q[i, j] if is_own else real(listed.q[0, j])
        if found < 0 or q < real(0):
            bad = True
            continue
        hit = False
        for t in range(true if remove_hits and j >= true else 0):
            hit |= classes.labels[i, t] == found
        log_q = tol(math.log(q), out.logits) if is_own else real(listed.log_q[0, j])
        value = (logits[i, found] - real(HUGE) if hit else logits[i, found]) - log_q
        out.logits[i, j] = real(-HUGE) if hit and q == real(0) else tol(value, out.logits)
        record(out, i, j, found, q)
    return bad


def scatter(i: int, classes: Classes, dy: Matrix, dx: Matrix) -> bool:
    bad = False
    for j in range(rank(), dy.shape[1], team()):
        found = class_at(classes, i, j, dx.shape[1])
        if found >= 0:
            atomic_add(dx, i, found, dy[i, j])
        bad |= found < 0
    return bad


class Sampling(Pass[Any]):
    launcher: Launcher
    listed = Drawn(None, None, None)

    def prepare(self) -> None:
        plan = self.plan
        self.own = next(name for name in ("Samples", "CustomizedSamples", "Labels") if name in plan.inputs)
        if self.own == "Labels":
            wanted = sample_of(self.job)
            self.law = draw(wanted)[1]
            self.listed = Drawn(*map(self.launcher.put, as_columns(wanted, plan["NT"], plan["NT+S"], plan.dtype)))

    def classes(self, block: Block) -> Classes:
        return Classes(block[self.own], self.listed.classes, block.get("Labels"))


class Forward(Sampling):
    def __call__(self, block: Block) -> None:
        launcher = self.launcher
        columns = self.plan["NT+S"]
        q = block.get("CustomizedProbabilities")
        q = expected_counts(launcher, self.law, block["Labels"], self.plan.dtype)[0] if q is None else q
        args = block["Logits"], self.classes(block), q, self.listed, self.plan.attrs["remove_accidental_hits"]
        launcher.run(sample, len(q), 100 * columns, *args, self.results(block), team=launcher.team_for(columns, 256))

    def results(self, block: Block) -> Results:
        return Results(
            block.get("Samples"), block.get("Probabilities"), block["SampledLogits"], block.get("SampledLabels")
        )

    def finish(self) -> dict[str, Any]:
        rows = self.job.rows
        plan = self.plan
        return {"LogitsDim": np.array([[rows], [plan["K"]]]), "LabelsDim": np.array([[rows], [plan["NT"]]])}


class Gradient(Sampling):
    def __call__(self, block: Block) -> None:
        dy = block["SampledLogits@GRAD"]
        dx = block["Logits@GRAD"]
        launcher = self.launcher
        sums = dx if dx.dtype == self.plan.dtype else launcher.zeros(dx.shape, self.plan.dtype)  # atomics need 32 bits
        launcher.run(scatter, len(dy), 0, self.classes(block), dy, sums, team=launcher.team_for(dy.shape[1], 256))
        if sums is not dx:
            gather(launcher, sums, dx.dtype, out=dx)
