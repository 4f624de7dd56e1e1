"""Checks a result before it is timed.

The references are too slow for a whole workload. So the kernel runs on all of it, and its first and its last rows
are held against the reference. For a gradient, the output's gradient is 0 outside those rows, so that the
reference gives the whole of a table's gradient too.
"""

from collections.abc import Callable, Iterator

import numpy as np

from opcli.bench.subjects import Subject
from opcli.checks.compare import explanation
from opcli.checks.conformance import reference
from opcli.checks.differences import dense
from opcli.checks.tolerance import compare_tensors
from opcli.engine.plan import Plan
from opcli.host import Array
from opcli.ops.case import Tensors
from opcli.ops.declare import GRAD, Kind, Role
from opcli.storage.source import ArraySource

ROWS, ENTRIES = 256, 1 << 21  # at most, at each end


def difference(name: str, actual: Array, expected: Array, rtol: float | None = None) -> str:
    verdict = compare_tensors(name, ArraySource(name, actual), ArraySource(name, expected), rtol)
    return "" if verdict.passed else f"{name}: {explanation(verdict)}"


def _ends(plan: Plan, offsets: Array | None) -> Iterator[dict[Role, slice]]:
    width = sum(given.width for given in plan.inputs.values() if given.tensor.role is Role.ROW)
    count = plan.rows if offsets is None else len(offsets) - 1
    taken = min(count, max(min(ROWS, ENTRIES // max(width, 1)), 1)) if width else count
    for start in sorted({0, count - taken}):
        part = slice(start, start + taken)
        rows = part if offsets is None else slice(offsets[part.start], offsets[part.stop])
        yield {Role.ROW: rows, Role.SEQUENCE: part}


def check(subject: Subject, grad: bool, compat: bool, run: Callable[[Tensors], Tensors]) -> str:
    """What is wrong with `run`'s results, or nothing."""
    operator, plan, tensors = subject.operator, subject.plan(grad), subject.tensors
    owner = next((tensor.name for tensor in operator.inputs if tensor.lod), "")
    offsets = tensors[f"{owner}@LOD{len(plan.lod) - 1}"] if plan.by_sequence else None
    for parts in _ends(plan, offsets):
        given = {name: tensors[name][parts.get(i.tensor.role, slice(None))] for name, i in plan.inputs.items()}
        if offsets is not None:
            given[f"{owner}@LOD0"] = (
                offsets[parts[Role.SEQUENCE].start : parts[Role.SEQUENCE].stop + 1] - parts[Role.ROW].start
            )
        masked = {}
        if grad:
            masked[operator.incoming.name] = incoming = np.zeros_like(tensors[operator.incoming.name])
            incoming[parts[operator.incoming.role]] = given[operator.incoming.name]
        actual, expected = run(tensors | masked), reference(operator, given, subject.attrs, grad, compat)
        for tensor in plan.outputs:
            name = tensor.name
            if tensor.role is Role.TABLE:
                height = len(tensors[name.removesuffix(GRAD)])
                ours, theirs = dense(actual, name, height), dense(expected, name, height)
            elif tensor.role in parts:
                ours, theirs = actual[name][parts[tensor.role]], expected[name]
                if tensor.role is Role.SEQUENCE and tensor.kind is not Kind.FLOAT:  # row numbers
                    theirs = np.where(theirs < 0, theirs, theirs + parts[Role.ROW].start)
            else:
                continue
            if problem := difference(name, ours, theirs, 1e-4 if plan.job.dtype.itemsize == 4 else None):
                return problem
    return ""
