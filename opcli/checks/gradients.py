"""What `grad-check` checks: the built-in cases, a file's data, and a port's gradients."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opcli.checks.compare import compare_member
from opcli.checks.conformance import cases_of
from opcli.checks.differences import Result, Settings, check_gradient
from opcli.checks.tolerance import Verdict
from opcli.engine.from_file import Task, plan_for, run_task
from opcli.engine.in_memory import BUDGET, prepare
from opcli.engine.names import answering, listing
from opcli.engine.plan import Plan
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host import distinct, memory
from opcli.host.interrupt import on_interrupt
from opcli.ops.case import Attrs, Tensors
from opcli.ops.declare import Role
from opcli.storage.files import Files, Location, parse

MOST_ENTRIES = 1 << 22  # in the rows that are checked


@dataclass
class Outcome:
    operator: str
    case: str
    inputs: list[Result]
    rows: list[int] | None = None
    """The seeded range of rows that stands for a large file."""
    port: list[Verdict] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        verdicts = [result.passed for result in self.inputs] + [verdict.passed for verdict in self.port]
        return all(verdicts) and any(result.checked for result in self.inputs)


def _check(request: Request, tensors: Tensors, attrs: Attrs, settings: Settings) -> list[Result]:
    plain = Request(request.name, flags=attrs, device=request.device, threads=request.threads, compat=request.compat)
    requests = [replace(plain, grad=grad, memory=BUDGET) for grad in (False, True)]
    return check_gradient(request.operator, tensors, lambda given, grad: prepare(requests[grad], given), settings)


def check_cases(request: Request, settings: Settings) -> Iterator[Outcome]:
    for case in cases_of(request.operator):
        if case.smooth:
            yield Outcome(
                request.name, case.name, _check(request, case.tensors, {**case.attrs, **request.flags}, settings)
            )


def _rows_to_check(plan: Plan, seed: int) -> range:
    width = sum(given.width for given in plan.read(Role.ROW).values())
    count = min(max(MOST_ENTRIES // max(width, 1), 1), plan.rows)
    start = int(np.random.default_rng(seed).integers(plan.rows - count + 1))
    return range(start, start + count)


def _load(plan: Plan, rows: range) -> Tensors:
    tensors = {}
    for name, given in plan.inputs.items():
        span = rows if given.tensor.role is Role.ROW else range(given.source.rows)
        memory.require(4 * 8 * len(span) * given.width, f"{given.source.label}, in float64 and with its gradient,")
        tensors[name] = given.rows(span).reshape(len(span), *given.shape[1:])
        given.source.verify()
        if given.tensor.lod and plan.by_sequence:
            inside = [offsets[(offsets > rows.start) & (offsets < rows.stop)] for _, offsets in plan.lod[-1].windows()]
            tensors[f"{name}@LOD0"] = distinct(np.concatenate([[rows.start, rows.stop], *inside])) - rows.start
    return tensors


def _judge_port(
    request: Request, location: Location | None, files: Files, port: str, rtol: float | None, atol: float | None
) -> list[Verdict]:
    theirs = files.container(parse(port))
    names = [tensor.name for tensor in plan_for(request, location, files).outputs]
    if not answering(theirs, names) and not (theirs.single and len(names) == 1):
        raise InputError(f"{theirs.label} holds none of {', '.join(names)}. There is: {listing(theirs.names())}")
    scratch = tempfile.TemporaryDirectory(prefix="opcli-")
    with scratch as folder, on_interrupt(scratch.cleanup), Files() as own:
        run_task(request, Task(location, Path(folder, "kernel.h5")), files)
        return [compare_member(theirs, own.file(Path(folder, "kernel.h5")), name, rtol, atol) for name in names]


def check_file(
    request: Request, text: str | None, settings: Settings, port: str | None, rtol: float | None, atol: float | None
) -> Outcome:
    location = parse(text) if text else None
    with Files() as files:
        # The gradient's plan may learn an attribute from a stored result; the forward plan then wants every input.
        learnt = plan_for(replace(request, grad_ones=True), location, files).job.attrs
        attrs = {
            a.name: learnt[a.name] for a in request.operator.attributes if a.from_files and learnt[a.name] is not None
        }
        plan = plan_for(
            replace(request, grad=False, grad_ones=False, flags={**request.flags, **attrs}), location, files
        )
        verdicts = _judge_port(replace(request, grad=True), location, files, port, rtol, atol) if port else []
        rows = _rows_to_check(plan, settings.seed)
        try:
            results = _check(request, _load(plan, rows), attrs, settings)
        except InputError:
            run_task(plan.request, Task(location, None), files)  # refuses too, naming the file and the true position
            raise
    for result in results:
        if isinstance(result.position, list) and plan.inputs[result.tensor].tensor.role is Role.ROW:
            result.position[0] += rows.start
    part = None if len(rows) == plan.rows else [rows.start, rows.stop]
    return Outcome(request.name, text or "bound tensors", results, part, verdicts)
