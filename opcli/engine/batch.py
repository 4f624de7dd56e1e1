"""Many inputs in one process: where each output goes, and running on past a refusal."""

import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opcli.engine.from_file import Task, default_name, run_task
from opcli.engine.report import Report
from opcli.engine.request import Request
from opcli.engine.totals import Loss
from opcli.errors import InputError
from opcli.storage import atomic, output
from opcli.storage.files import Files, Location
from opcli.storage.urls import redacted, refuse_url


@dataclass
class Schedule:
    several: bool
    """It is a batch, even if a pattern matched only one group."""
    tasks: list[Task] = field(default_factory=list)
    settled: list[Report] = field(default_factory=list)
    """Inputs that were refused or skipped before the start."""

    def sweep(self) -> None:
        for folder in {os.path.dirname(os.path.realpath(task.output)) for task in self.tasks if task.output}:
            atomic.sweep(Path(folder))


def refused(request: Request, source: object, error: BaseException) -> Report:
    text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    source = redacted(str(source))
    named = text if str(source).partition(":")[0] in text else f"{source}: {text}"
    return Report(request.name, request.grad, str(source), status="refused", error=named, device=request.device)


def _expand(request: Request, inputs: Sequence[str], files: Files, plan: Schedule) -> list[Location]:
    found: list[Location] = []
    for text in inputs:
        try:
            locations, is_pattern = files.expand(text)
        except InputError as error:
            if len(inputs) == 1:
                raise
            plan.settled.append(refused(request, text, error))
            continue
        plan.several |= is_pattern
        record = output.read_record(locations[0].path) if len(inputs) > 1 and not locations[0].inside else {}
        if record.get("operator") == request.name and "opcli_case" not in record:
            plan.settled.append(Report(request.name, request.grad, text, status="skipped", device=request.device))
        else:
            found += locations
    if not found and all(report.status == "skipped" for report in plan.settled):
        raise InputError(f"every input is an earlier output of {request.name}, so there is nothing to run")
    return found


def beside(path: Path) -> Path:
    """The folder that an input lies in. An input that is a folder itself may be spelt `.`."""
    return Path(os.path.abspath(path)).parent if path.name in ("", "..") else path.parent


def _check_clashes(tasks: list[Task]) -> None:
    read = {os.path.realpath(task.input.path) for task in tasks if task.input}
    taken: dict[str, Task] = {}
    for task in tasks:
        assert task.input
        # Without outputs, an input that is given twice would count twice in the total.
        key = (
            os.path.realpath(task.output) if task.output else f"{os.path.realpath(task.input.path)}:{task.input.inside}"
        )
        if (other := taken.setdefault(key, task)) is not task:
            what = f"would both be written to {task.output}" if task.output else "are the same input"
            raise InputError(f"{other.input} and {task.input} {what}. Rename one, or run them apart")
        if key in read:
            raise InputError(f"{task.output}, the output of {task.input}, is itself an input. Choose another --output")


def schedule(
    request: Request, inputs: Sequence[str], target: str | None, write: bool, resume: bool, files: Files
) -> Schedule:
    if not inputs and not (request.bindings and (target or not write)):
        raise InputError("give an INPUT, or else bind every tensor with --input and name the --output")
    if not write and (target or resume):
        raise InputError(f"--no-output and {'--output' if target else '--resume'} do not go together")
    refuse_url(target or "")
    plan = Schedule(several=len(inputs) > 1)
    locations = _expand(request, inputs, files, plan) if inputs else []
    for text in request.supplements:
        files.container(files.parse(text))
    folder = (
        Path(target) if target and inputs and (plan.several or target.endswith("/") or os.path.isdir(target)) else None
    )
    if target and not folder:
        output.check_name(Path(target))
        plan.tasks = [Task(next(iter(locations), None), Path(target), resume)]
        return plan
    if folder and not folder.is_dir() and (folder.exists() or folder.suffix.lower() in output.SUFFIXES):
        raise InputError(f"with several inputs --output names a folder, and {folder} is a file's name")
    plan.tasks = (
        [
            Task(
                location, (folder or beside(location.path)) / default_name(request, location) if write else None, resume
            )
            for location in locations
        ]
        if inputs
        else [Task(None, None)]
    )
    if plan.several:
        _check_clashes(plan.tasks)
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"the folder {folder} cannot be made: {error.strerror}") from error
    return plan


def attempt(request: Request, task: Task, files: Files, progress: Callable[[float], None] | None = None) -> Report:
    try:
        return run_task(request, task, files, progress)
    except Exception as error:
        return refused(request, task.input, error)


def run_here(
    request: Request, plan: Schedule, files: Files, progress: Callable[[float], None]
) -> Generator[Report, None, None]:
    """`progress` is told how many tasks are done, with the running one as a fraction."""
    for number, task in enumerate(plan.tasks):

        def within(done: float, number: int = number) -> None:
            progress(number + done)

        yield (attempt if plan.several else run_task)(request, task, files, within)


def total(reports: Sequence[Report], has_loss: bool) -> dict[str, object]:
    statuses = [report.status for report in reports]
    loss = sum((report.loss for report in reports if report.loss), Loss()).figures() if has_loss else {}
    if "first_not_finite" in loss:
        loss["first_not_finite_in"] = next(report.input for report in reports if report.loss and report.loss.first_bad)
    counts = {
        status.replace(" ", "_"): statuses.count(status) for status in ("done", "up to date", "skipped", "refused")
    }
    return {**loss, "complete": "refused" not in statuses, **counts}
