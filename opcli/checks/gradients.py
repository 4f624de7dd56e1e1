"""What `grad-check` checks: the built-in cases, a file's data, and a port's gradients."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from opcli.checks.compare import compare_member
from opcli.checks.conformance import cases_of, is_small
from opcli.checks.differences import Result, Settings, check_gradient
from opcli.checks.problem import Problem, excerpt
from opcli.checks.rounding import streamed_tolerances
from opcli.checks.tolerance import Tolerance, Verdict
from opcli.engine.batch.item import Item, prepare_file, run_item
from opcli.engine.request import Request
from opcli.engine.run import blocks
from opcli.engine.run.blocks import Bound
from opcli.errors import InputError
from opcli.host import processes
from opcli.interrupt import on_interrupt
from opcli.ops.case import Case, Tensors
from opcli.ops.job import counted
from opcli.ops.tensors import MASK, Role
from opcli.storage.files import Files, Location
from opcli.storage.members import answering, listing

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


def _check(request: Request, bound: Bound, rows: range, settings: Settings) -> list[Result]:
    problem = excerpt(bound, rows, flat=True)
    job = bound.job

    def evaluate(tensors: Tensors, grad: bool) -> Tensors:
        return replace(problem, tensors=tensors).run(grad, request.device, request.threads)

    results = check_gradient(request.operator, problem.tensors, evaluate, settings)
    for result in results:
        if isinstance(result.position, list) and job.plan.inputs[result.tensor].tensor.role is Role.ROW:
            result.position[:1] = map(int, np.unravel_index(rows.start + result.position[0], job.lead))
    return results


def _built_in_cases(request: Request) -> list[Case]:
    return [case for case in cases_of(request.operator) if case.smooth and is_small(case)]


def _check_case(request: Request, case: Case, settings: Settings) -> Outcome:
    bound = Problem(request.operator, case.tensors, {**case.attrs, **request.flags}, bool(request.compat)).bound(False)
    return Outcome(request.name, case.name, _check(request, bound, range(bound.job.rows), settings))


def check_cases(requests: Sequence[Request], settings: Settings, progress: Callable[[float], None]) -> list[Outcome]:
    """The built-in cases of each operator. `progress` is told the share that is done.

    On the CPU, processes share them, as compiling takes most of a first run. The operators take turns, so that two
    processes seldom compile the same kernel.
    """
    cases = [(turn, request, case) for request in requests for turn, case in enumerate(_built_in_cases(request))]
    cases.sort(key=lambda each: each[0])
    tasks = [partial(_check_case, request, case, settings) for _, request, case in cases]
    most = requests[0].thread_count if requests[0].device == "cpu" else 1
    outcomes = processes.results_of(tasks, most, lambda done: progress(done / len(tasks)))
    return [outcome for request in requests for outcome in outcomes if outcome.operator == request.name]


def _rows_to_check(bound: Bound, seed: int) -> range:
    """A seeded range of rows. If its first row is padding, it starts at one that counts."""
    job = bound.job
    width = sum(slot.width for slot in job.plan.inputs.values() if slot.tensor.role is Role.ROW)
    count = min(max(MOST_ENTRIES // max(width, 1), 2), job.rows)
    start = int(np.random.default_rng(seed).integers(job.rows - count + 1))
    if count < job.rows and (job.plan.operator.loss or MASK.name in job.plan):
        for block in blocks.of_indices(bound):
            live = np.flatnonzero(counted(block) if job.plan.operator.loss else block[MASK.name]) + block.rows.start
            if len(live):
                chosen = int(live[min(int(np.searchsorted(live, start)), len(live) - 1)])
                if chosen >= start or block.rows.stop == job.rows:
                    start = min(chosen, job.rows - count)
                    break
    return range(start, start + count)


def _judge_port(
    request: Request, location: Location | None, files: Files, port: str, given: Tolerance
) -> list[Verdict]:
    theirs = files.container(files.parse(port))
    prepared = prepare_file(request, location, files)
    names = list(prepared.bound.job.plan.outputs)
    if not answering(theirs, names) and not (theirs.single and len(names) == 1):
        raise InputError(f"{theirs.label} holds none of {', '.join(names)}. There is: {listing(theirs.names())}")
    scratch = tempfile.TemporaryDirectory(prefix="opcli-")
    with scratch as folder, on_interrupt(scratch.cleanup), Files() as own:
        run_item(request, Item(location, path := Path(folder, "kernel.h5")), files)
        each = streamed_tolerances(prepared, Path(folder)) if given.rtol is given.atol is None else {}
        lone = theirs.single and len(names) == 1
        return [
            compare_member(theirs, own.file(path), name, given._replace(each=each.get(name)), lone)[0] for name in names
        ]


def check_file(request: Request, text: str | None, settings: Settings, port: str | None, given: Tolerance) -> Outcome:
    with Files() as files:
        location = files.parse(text) if text else None
        # The gradient's plan may learn an attribute from a stored result; the forward plan then wants every input.
        learnt = prepare_file(replace(request, grad_ones=True), location, files).bound.job.attrs
        attrs = {
            a.name: learnt[a.name] for a in request.operator.attributes if a.from_files and learnt[a.name] is not None
        }
        forward = replace(request, grad=False, grad_ones=False, flags={**request.flags, **attrs})
        bound = prepare_file(forward, location, files).bound
        verdicts = _judge_port(replace(request, grad=True), location, files, port, given) if port else []
        rows = _rows_to_check(bound, settings.seed)
        try:
            results = _check(request, bound, rows, settings)
        except InputError:
            run_item(forward, Item(location, None), files)  # refuses too, naming the file and the true position
            raise
    part = None if len(rows) == bound.job.rows else [rows.start, rows.stop]
    return Outcome(request.name, text or "bound tensors", results, part, verdicts)
