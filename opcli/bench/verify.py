"""Checks a result before it is timed.

The references are too slow for a whole workload. So the kernel runs on all of it, and its first and its last rows
are held against the reference. For a gradient, the output's gradient is 0 outside those rows, so that the
reference gives the whole of a table's gradient too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opcli.checks.problem import Problem, dense, excerpt, sequences_in
from opcli.checks.reference import reference
from opcli.checks.tolerance import RTOLS, Tolerance, compare_tensors
from opcli.engine.run.blocks import Bound
from opcli.host import Array
from opcli.ops.case import Tensors
from opcli.ops.tensors import Kind, Role
from opcli.storage.source import ArraySource

ROWS = 256  # about, at each end
ENTRIES = 1 << 21  # about, at each end


def difference(name: str, actual: Array, expected: Array, rtol: float | None = None, each: Array | None = None) -> str:
    tolerance = Tolerance(rtol, each=None if each is None else ArraySource(name, each))
    verdict = compare_tensors(name, ArraySource(name, actual), ArraySource(name, expected), tolerance)
    return "" if verdict.passed else f"{name}: {verdict.explanation()}"


def _rounded_difference(name: str, actual: Array, expected: Array) -> str:
    """For a product of slopes that were rounded to 16 bits. An entry is off by a share of its row's largest."""
    largest = np.abs(expected).max(-1 if expected.shape[-1] > 1 else None, keepdims=True, initial=0)
    return difference(name, actual, expected, each=np.broadcast_to(RTOLS[2] * largest, expected.shape))


def _ends(bound: Bound) -> Iterator[range]:
    """Whole sequences, if the job has any."""
    job = bound.job
    width = sum(slot.width for slot in job.plan.inputs.values() if slot.tensor.role is Role.ROW)
    count = min(job.rows, max(min(ROWS, ENTRIES // max(width, 1)), 1)) if width else job.rows
    has_sequences = bound.program.by_sequence or job.plan.levels or job.plan.axes > 1
    offsets = (
        next(bound.cuts.windows(job.sequences + 1))[1]
        if has_sequences
        else np.array([0, count, job.rows - count, job.rows])
    )
    yield range(int(offsets[offsets >= count].min()))
    if start := int(offsets[offsets <= job.rows - count].max()):
        yield range(start, job.rows)


def _part(array: Any, rows: int, span: range) -> Any:
    return array.reshape(rows, -1)[span.start : span.stop]


def check(problem: Problem, grad: bool, run: Callable[[Tensors], Tensors], device: str = "cpu") -> str:
    """What is wrong with `run`'s results, or nothing. It is given the tensors that differ from the problem's."""
    operator = problem.operator
    bound = problem.bound(grad)
    plan = bound.job.plan
    is_half = bool(operator.heads) and plan.inputs[operator.heads[0].weight].dtype.itemsize == 2
    unrounded = partial(difference, rtol=1e-4 if plan.dtype.itemsize == 4 else None)
    compare = _rounded_difference if is_half and grad and device == "gpu" else unrounded
    for rows in _ends(bound):
        spans = {Role.ROW: (bound.job.rows, rows), Role.SEQUENCE: (bound.job.sequences, sequences_in(bound, rows)[0])}
        masked = {}
        if grad:
            name = operator.incoming.name
            place = spans[operator.incoming.role]
            masked[name] = np.zeros(problem.tensors[name].shape, plan.dtype)
            _part(masked[name], *place)[...] = _part(problem.tensors[name], *place)
        actual = run(masked)
        expected = reference(excerpt(bound, rows), grad)
        for name, slot in plan.outputs.items():
            if slot.tensor.role in spans:
                values = actual[name]
                if bound.job.is_scattered(slot):
                    values = np.moveaxis(np.asarray(values), plan.class_axis or 0, -1)
                ours = np.asarray(_part(values, *spans[slot.tensor.role]))
                theirs = expected[name].reshape(ours.shape)
                if slot.tensor.role is Role.SEQUENCE and slot.tensor.kind is Kind.INTEGER:  # row numbers
                    theirs = np.where(theirs < 0, theirs, theirs + rows.start)
            elif slot.tensor.role is Role.WHOLE:
                continue
            else:
                ours, theirs = dense(actual, name), dense(expected, name)
            if found := compare(name, ours, theirs):
                return found
    return ""
