"""What is timed: an operator's own workloads at any size, or a user's file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from opcli.bench.rigs import Rig
from opcli.checks.problem import Problem, excerpt
from opcli.engine.batch.item import prepare_file
from opcli.engine.request import Request
from opcli.engine.run.results import layouts_of
from opcli.errors import InputError
from opcli.ops.case import Workload, normal
from opcli.ops.declare import Operator
from opcli.storage.files import Files

SIMULATED_SIZE = 6


class Subject(NamedTuple):
    name: str
    problem: Problem
    sizes: dict[str, int]


def completed(problem: Problem) -> Problem:
    """The problem with every attribute's value, and a random gradient for the output."""
    bound = problem.bound(False)
    operator = problem.operator
    problem = replace(problem, attrs={a.name: bound.job.attrs[a.name] for a in operator.attributes if a.from_files})
    if not operator.differentiated:
        return problem
    layout = layouts_of(bound)[operator.differentiated]
    return problem.holding(
        {operator.incoming.name: normal(np.random.default_rng(1), *layout.shape).astype(layout.dtype, copy=False)}
    )


def workloads(operator: Operator) -> Sequence[Workload]:
    return operator.module("bench").WORKLOADS


def _default_sizes(workload: Workload, rig: Rig) -> dict[str, int]:
    if rig.simulated:
        return {key: min(size, SIMULATED_SIZE) for key, size in workload.sizes.items()}
    return {
        key: size * (rig.scale if key == "rows" and workload.name != "small" else 1)
        for key, size in workload.sizes.items()
    }


def generated(
    request: Request, names: Sequence[str], sizes: Mapping[str, Sequence[int]], dtype: str | None, rig: Rig
) -> Iterator[Subject]:
    """Each workload at each combination of `sizes`."""
    for workload in workloads(request.operator):
        if names and workload.name not in names:
            continue
        for values in product(*(sizes.get(key) or [size] for key, size in _default_sizes(workload, rig).items())):
            chosen = dict(zip(workload.sizes, values, strict=True))
            tensors, attrs = workload.build(np.random.default_rng(0), **chosen)
            problem = Problem(request.operator, tensors, {**attrs, **request.flags}, bool(request.compat))
            del tensors
            problem = problem.as_type(dtype or workload.dtype)
            yield Subject(workload.name, completed(problem), chosen)


def from_file(request: Request, text: str | None) -> Subject:
    with Files() as files:
        bound = prepare_file(replace(request, grad=False), files.parse(text) if text else None, files).bound
        if bound.job.rows == 0:
            raise InputError(f"{text} has no rows, so there is nothing to time")
        return Subject(text or "bound tensors", completed(excerpt(bound, range(bound.job.rows))), {})
