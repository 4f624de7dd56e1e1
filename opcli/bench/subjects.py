"""What is timed: an operator's own workloads at any size, or a user's file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from opcli.engine.bind import Binding
from opcli.engine.from_file import plan_for
from opcli.engine.plan import Plan, make_plan
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host import memory
from opcli.ops.case import Attrs, Tensors, Workload
from opcli.ops.declare import Operator
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files, parse


@dataclass
class Subject:
    operator: Operator
    name: str
    tensors: Tensors
    """The forward inputs, and the output's gradient if there is one."""
    attrs: Attrs
    sizes: dict[str, int] = field(default_factory=dict)

    def plan(self, grad: bool) -> Plan:
        return make_plan(Binding(Request(self.operator.name, grad, flags=self.attrs), Arrays(self.tensors), Files()))


def _completed(subject: Subject) -> Subject:
    """With every attribute's value, and a random gradient for the output."""
    plan, operator = subject.plan(False), subject.operator
    subject.attrs = {a.name: plan.job.attrs[a.name] for a in operator.attributes if a.from_files}
    if operator.differentiated:
        layout = plan.layouts()[operator.differentiated]
        subject.tensors[operator.incoming.name] = np.random.default_rng(1).standard_normal(layout.shape, layout.dtype)
    return subject


def workloads(operator: Operator) -> Sequence[Workload]:
    return operator.module("bench").WORKLOADS


def generated(
    request: Request, names: Sequence[str], sizes: Mapping[str, Sequence[int]], dtype: str, cap: int | None
) -> Iterator[Subject]:
    """Each workload at each combination of `sizes`. `cap` bounds the sizes that were not asked for."""
    for workload in workloads(request.operator):
        if names and workload.name not in names:
            continue
        choices = [sizes.get(key) or [min(size, cap or size)] for key, size in workload.sizes.items()]
        for values in product(*choices):
            chosen = dict(zip(workload.sizes, values, strict=True))
            tensors, attrs = workload.build(np.random.default_rng(0), **chosen)
            tensors = {name: v.astype(dtype, copy=False) if v.dtype.kind == "f" else v for name, v in tensors.items()}
            yield _completed(Subject(request.operator, workload.name, tensors, {**attrs, **request.flags}, chosen))


def from_file(request: Request, text: str | None) -> Subject:
    with Files() as files:
        plan = plan_for(replace(request, grad=False), parse(text) if text else None, files)
        memory.require(3 * sum(given.source.nbytes for given in plan.inputs.values()), "a benchmark of this file")
        if plan.rows == 0:
            raise InputError(f"{text} has no rows, so there is nothing to time")
        tensors = {name: np.array(given.whole()).reshape(given.shape) for name, given in plan.inputs.items()}
        for name, given in plan.inputs.items():
            for at, level in enumerate(plan.lod if given.tensor.lod else ()):
                tensors[f"{name}@LOD{at}"] = np.array(next(level.windows(level.sequences + 1))[1])
    attrs = {a.name: plan.job.attrs[a.name] for a in request.operator.attributes if a.from_files}
    return _completed(Subject(request.operator, text or "bound tensors", tensors, attrs))
