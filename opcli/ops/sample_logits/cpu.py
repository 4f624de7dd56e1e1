"""sample-logits on the CPU: the drawn list in vectors, with its logits prefetched, and the gradient without atomics."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opcli.host import Array, DType
from opcli.kernels import LANES, Sample
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    as_row,
    hidden,
    load,
    load_at,
    log,
    prefetch,
    present,
    store_over,
    store_whole,
    where,
)
from opcli.kernels.sampler import Drawn, Law, as_columns, draw, expected_count, is_label
from opcli.kernels.scalars import tol, tol_vector
from opcli.kernels.signature import scratch
from opcli.kernels.targets import Targets
from opcli.ops.job import Block
from opcli.ops.sample_logits import portable
from opcli.ops.sample_logits.portable import Classes, Results, class_at, record
from opcli.ops.sampling import hit_penalty, sample_of

AHEAD = 128  # cache lines that are prefetched at least


class Columns(NamedTuple):
    law: Law
    listed: Drawn
    gathered: Matrix
    """The listed classes alone, filled up to whole vectors."""
    fetched: Matrix
    """A row for each of those vectors. Together they are ascending columns on all the cache lines that are read."""
    own: Matrix
    """Scratch for the Q of the labels of LANES rows, and below it their log Q."""


def _write_listed(
    i: int, logits: Matrix, labels: Matrix, columns: Columns, penalty: float, out: Results, stop: int
) -> None:
    _, listed, gathered, fetched, _ = columns
    ahead = AHEAD // (len(fetched) * fetched.shape[1]) + 1
    for vector in range(len(fetched)):
        for k in range(fetched.shape[1]):
            prefetch(logits, i + ahead, fetched[vector, hidden(k)])
        j = labels.shape[1] + vector * LANES
        classes = load(listed.classes, 0, j)
        values = load_at(logits, i, gathered, vector * LANES)
        if present(out.samples):
            store_over(out.samples, i, j, classes, stop)
        if present(out.probabilities):
            store_over(out.probabilities, i, j, load(listed.q, 0, j), stop)
        masked = where(is_label(classes, Targets(labels, -1), i), values - penalty, values)
        store_over(out.logits, i, j, tol_vector(masked - load(listed.log_q, 0, j)), stop)


def from_list(
    start: int, stop: int, logits: Matrix, labels: Matrix, columns: Columns, penalty: float, out: Results
) -> int:
    own = columns.own
    flat = as_row(labels)
    true = labels.shape[1]
    for top in range(start, stop, LANES):
        bottom = min(top + LANES, stop)
        for at in range(0, (bottom - top) * true, LANES):
            q = expected_count(load(flat, 0, top * true + at), columns.law)
            store_whole(own, 0, at, q)
            store_whole(own, 1, at, log(q))
        for i in range(top, bottom):
            _write_listed(i, logits, labels, columns, penalty, out, stop)
            for j in range(true):
                label = labels[i, j]
                if label < 0 or label >= logits.shape[1]:
                    return i
                prefetch(logits, i + LANES, labels[min(i + LANES, len(labels) - 1), j])
                at = (i - top) * true + j
                out.logits[i, j] = tol(logits[i, label] - own[1, at], out.logits)
                record(out, i, j, label, own[0, at])
    return -1


def _in_rows(values: Array, rows: int, width: int) -> Array:
    """The last value fills what is left."""
    return values.take(np.arange(rows * width), mode="clip").reshape(rows, width)


@lru_cache(2)
def _columns(sample: Sample, true: int, dtype: DType, itemsize: int) -> Columns:
    classes, law = draw(sample)
    vectors = -(-sample.size // LANES)
    each_line = 64 // itemsize
    lines = np.arange(0, sample.classes, each_line) if sample.classes < each_line * sample.size else np.sort(classes)
    return Columns(
        law=law,
        listed=as_columns(sample, true, true + sample.size, dtype),
        gathered=_in_rows(classes, vectors, LANES),
        fetched=_in_rows(lines, vectors, -(-len(lines) // vectors)),
        own=scratch(2, LANES * true, dtype),
    )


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
    def prepare(self) -> None:
        self.has_list = "CustomizedSamples" not in self.plan.inputs and self.plan.attrs["num_samples"] > 0
        if not self.has_list:
            super().prepare()

    def __call__(self, block: Block) -> None:
        if not self.has_list:
            return super().__call__(block)
        logits = block["Logits"]
        labels = block["Labels"]
        columns = _columns(sample_of(self.job), labels.shape[1], self.plan.dtype, logits.itemsize)
        args = logits, labels, columns, hit_penalty(self.plan), self.results(block)
        self.launcher.run(from_list, len(labels), 512 + 80 * columns.gathered.size, *args)


class Gradient(portable.Sampling):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        dy = block["SampledLogits@GRAD"]
        dx = block["Logits@GRAD"]
        row_bytes = 64 * dy.shape[1] + dx.shape[1] * dx.itemsize
        sums = scratch(dx.shape[1], 1, np.float64)
        self.launcher.run(scatter, len(dx), row_bytes, self.classes(block), dy, dx, sums)
