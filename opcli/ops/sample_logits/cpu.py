"""sample-logits on the CPU: the drawn list in vectors, with its logits prefetched, and the gradient without atomics."""

from typing import NamedTuple

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Matrix, load, prefetch, present, store_over, where
from opcli.kernels.sampler import Drawn, expected_counts, is_label
from opcli.kernels.scalars import tol, tol_vector
from opcli.kernels.targets import Targets
from opcli.ops.job import Block
from opcli.ops.sample_logits import portable
from opcli.ops.sample_logits.portable import Classes, Results, class_at, record
from opcli.ops.sampling import hit_penalty

AHEAD = 64  # entries that are prefetched at least


class Columns(NamedTuple):
    own: Drawn
    """Each row's labels."""
    listed: Drawn
    ascending: Matrix
    """The listed classes in the order in which they lie in a row."""


def from_list(start: int, stop: int, logits: Matrix, classes_of: Columns, penalty: float, out: Results) -> int:
    own, listed, ascending = classes_of
    labels = own.classes
    true = own.classes.shape[1]
    columns = out.logits.shape[1]
    ahead = AHEAD // columns + 1
    for i in range(start, stop):
        for j in range(true):
            if labels[i, j] < 0 or labels[i, j] >= logits.shape[1]:
                return i
            prefetch(logits, i + ahead, labels[min(i + ahead, stop - 1), j])
            out.logits[i, j] = tol(logits[i, labels[i, j]] - own.log_q[i, j], out.logits)
            record(out, i, j, labels[i, j], own.q[i, j])
        for j in range(true, columns):
            prefetch(logits, i + ahead, ascending[0, j])
            out.logits[i, j] = logits[i, listed.classes[0, j]]
        for j in range(true, columns, LANES):
            classes = load(listed.classes, 0, j)
            gathered = load(out.logits, i, j)
            if present(out.samples):
                store_over(out.samples, i, j, classes, stop)
            if present(out.probabilities):
                store_over(out.probabilities, i, j, load(listed.q, 0, j), stop)
            masked = where(is_label(classes, Targets(labels, -1), i), gathered - penalty, gathered)
            store_over(out.logits, i, j, tol_vector(masked - load(listed.log_q, 0, j)), stop)
    return -1


def scatter(start: int, stop: int, classes: Classes, dy: Matrix, dx: Matrix, sums: Matrix) -> int:
    """Repeats add up in `sums`, one float64 row.

    `dx` is only written: reading a page of fresh zeros before writing it would cost a second fault.
    """
    for i in range(start, stop):
        for j in range(dy.shape[1]):
            found = class_at(classes, i, j, dx.shape[1])
            if found < 0:
                return i
            sums[found] = 0
        for j in range(dy.shape[1]):
            found = classes.own[i, j] if j < classes.own.shape[1] else classes.shared[0, j]
            sums[found] += dy[i, j]
            dx[i, found] = sums[found]
    return -1


class Forward(portable.Forward):
    def __call__(self, block: Block) -> None:
        if self.own != "Labels":
            return super().__call__(block)
        plan = self.plan
        labels = block["Labels"]
        own = Drawn(labels, *expected_counts(self.launcher, self.law, labels, plan.dtype))
        args = Columns(own, self.listed, np.sort(self.listed.classes)), hit_penalty(plan)
        self.launcher.run(from_list, len(labels), 80 * plan["NT+S"], block["Logits"], *args, self.results(block))


class Gradient(portable.Sampling):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        dy = block["SampledLogits@GRAD"]
        dx = block["Logits@GRAD"]
        row_bytes = 64 * dy.shape[1] + dx.shape[1] * dx.itemsize
        sums = ((dx.shape[1],), np.float64)
        self.launcher.run(scatter, len(dx), row_bytes, self.classes(block), dy, dx, scratch=[sums])
