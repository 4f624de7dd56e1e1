"""What is timed: an operator's own workloads at any size, or a user's file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from opcli.bench.rigs import Rig
from opcli.checks import problem as problems
from opcli.checks.problem import Problem
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.ops.case import Workload, between
from opcli.ops.declare import Operator
from opcli.ops.tensors import Kind

SIMULATED_SIZE = 6
ENTRIES = 300_000, 50_000_000  # that a random job reads, or computes on the way
TYPES = "float32", "float32", "float16", "bfloat16"


class Subject(NamedTuple):
    name: str
    problem: Problem
    sizes: dict[str, int]


def completed(problem: Problem) -> Problem:
    """The problem with every attribute's value, and a random gradient for the output."""
    attrs = problem.bound(False).job.attrs
    names = [attribute.name for attribute in problem.operator.attributes if attribute.from_files]
    return replace(problem, attrs={name: attrs[name] for name in names}).with_gradient(np.random.default_rng(1))


def workloads(operator: Operator) -> Sequence[Workload]:
    return operator.module("bench").WORKLOADS


def _default_sizes(workload: Workload, rig: Rig) -> dict[str, int]:
    if rig.simulated:
        return {key: min(size, SIMULATED_SIZE) for key, size in workload.sizes.items()}
    return {
        key: size * (rig.scale if key == "rows" and workload.name != "small" else 1)
        for key, size in workload.sizes.items()
    }


def _built(request: Request, workload: Workload) -> Subject:
    tensors, attrs = workload.build(np.random.default_rng(0), **workload.sizes)
    problem = Problem(request.operator, tensors, {**attrs, **request.flags}, bool(request.compat))
    del tensors
    problem = problem.as_type(workload.dtype)
    return Subject(workload.name, completed(problem), workload.sizes)


def generated(
    request: Request, names: Sequence[str], sizes: Mapping[str, Sequence[int]], dtype: str | None, rig: Rig
) -> Iterator[Subject]:
    """Each workload at each combination of `sizes`."""
    for workload in workloads(request.operator):
        if names and workload.name not in names:
            continue
        for values in product(*(sizes.get(key) or [size] for key, size in _default_sizes(workload, rig).items())):
            chosen = dict(zip(workload.sizes, values, strict=True))
            yield _built(request, replace(workload, sizes=chosen, dtype=dtype or workload.dtype))


def at_random(request: Request, count: int, seed: int, dtype: str | None, rig: Rig) -> Iterator[Subject]:
    """Jobs whose kind, shape, size and type are drawn. Each is named after them."""
    for number in range(count):
        rng = np.random.default_rng([seed, number, *request.name.encode()])
        drawn = request.operator.module("bench").random(rng, between(rng, *ENTRIES))
        has_floats = any(tensor.kind is Kind.FLOAT and tensor.grad for tensor in request.operator.inputs)
        own_type = dtype or (str(rng.choice(TYPES)) if has_floats else drawn.dtype)
        sizes = _default_sizes(drawn, rig)
        words = [drawn.name, *(f"{key}={size}" for key, size in sizes.items()), *([own_type] if has_floats else [])]
        yield _built(request, Workload(" ".join(words), drawn.build, sizes, own_type))


def from_file(request: Request, text: str | None) -> Subject:
    problem = problems.from_file(request, text)
    if problem.bound(False).job.rows == 0:
        raise InputError(f"{text} has no rows, so there is nothing to time")
    return Subject(text or "bound tensors", completed(problem), {})
