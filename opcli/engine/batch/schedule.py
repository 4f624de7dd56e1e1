"""Many inputs in one process: where each output goes, and running on past a refusal."""

import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from opcli.engine.batch.item import Item, attempt, compute_here, run_item
from opcli.engine.batch.report import Report, refused
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.storage import atomic, output
from opcli.storage.files import Files, Location, stem
from opcli.storage.formats import WRITERS
from opcli.storage.urls import refuse_url


@dataclass
class Schedule:
    several: bool
    """Whether it is a batch, which it is even if a pattern matched only one group."""
    items: list[Item] = field(default_factory=list)
    settled: list[Report] = field(default_factory=list)
    """Inputs that were refused or skipped before the start."""

    def sweep(self) -> None:
        for folder in {item.folder for item in self.items if item.folder}:
            atomic.sweep(folder)


def default_name(request: Request, location: Location) -> str:
    """`in.h5:/step_1` gives `in.step_1.sample-logits.h5`."""
    job = f"{request.name}-grad" if request.grad else request.name
    usual = "parquet" if request.carry else "npz" if location.path.suffix.lower() == ".npz" else "h5"
    suffix = request.output_format or usual
    return ".".join([stem(location.path), *filter(None, location.inside.split("/")), job, suffix])


def _expand(request: Request, inputs: Sequence[str], files: Files, schedule: Schedule) -> list[Location]:
    found: list[Location] = []
    for text in inputs:
        try:
            locations, is_pattern = files.expand(text)
        except InputError as error:
            if len(inputs) == 1:
                raise
            schedule.settled.append(refused(request, text, error))
            continue
        schedule.several |= is_pattern
        record = output.read_record(locations[0].path) if len(inputs) > 1 and not locations[0].inside else {}
        if record.get("operator") == request.name and "opcli_case" not in record:
            schedule.settled.append(Report(request.name, request.grad, text, status="skipped", device=request.device))
        else:
            found += locations
    if not found and all(report.status == "skipped" for report in schedule.settled):
        raise InputError(f"every input is an earlier output of {request.name}, so there is nothing to run")
    return found


def _beside(path: Path) -> Path:
    """The folder that an input lies in. An input that is a folder itself may be spelt `.`."""
    return Path(os.path.abspath(path)).parent if path.name in ("", "..") else path.parent


def _check_clashes(items: list[Item]) -> None:
    read = {os.path.realpath(item.input.path) for item in items if item.input}
    taken: dict[tuple[str, str], Item] = {}
    for item in items:
        assert item.input
        # Without outputs, an input that is given twice would count twice in the total.
        key = os.path.realpath(item.output or item.input.path), "" if item.output else item.input.inside
        if (other := taken.setdefault(key, item)) is not item:
            what = f"would both be written to {item.output}" if item.output else "are the same input"
            raise InputError(f"{other.input} and {item.input} {what}. Rename one, or run them apart")
        if item.output and key[0] in read:
            raise InputError(f"{item.output}, the output of {item.input}, is itself an input. Choose another --output")


def _output_folder(target: str, several: bool) -> Path | None:
    """The folder that `--output` names, or None if it names a file."""
    path = Path(target)
    if not (several or target.endswith("/") or path.is_dir()):
        return None
    if not path.is_dir() and (path.exists() or path.suffix.lower() in output.SUFFIXES):
        raise InputError(f"with several inputs --output names a folder, and {path} is a file's name")
    return path


def _check_format(request: Request, name: Path | None) -> None:
    """`name` is the output's, if it is given."""
    suffix = name.suffix.lower() if name else f".{request.output_format or 'parquet'}"
    if name and request.output_format and WRITERS[suffix] != WRITERS[f".{request.output_format}"]:
        raise InputError(f"--output {name} and --output-format {request.output_format} name different formats")
    if request.carry and suffix != output.TABLE:
        raise InputError(f"--carry copies a column into a table, so the output must be {output.TABLE}")


def make_schedule(
    request: Request, inputs: Sequence[str], target: str | None, files: Files, *, write: bool, resume: bool
) -> Schedule:
    if not inputs and not (request.bindings and (target or not write)):
        raise InputError("give an INPUT, or else bind every tensor with --input and name the --output")
    if not write and (target or resume):
        raise InputError(f"--no-output and {'--output' if target else '--resume'} do not go together")
    refuse_url(target or "")
    schedule = Schedule(several=len(inputs) > 1)
    locations = _expand(request, inputs, files, schedule) if inputs else []
    for text in request.supplements:
        files.container(files.parse(text))
    folder = _output_folder(target, schedule.several) if target and inputs else None
    if not inputs or (target and not folder):
        if target:
            output.check_name(Path(target))
            _check_format(request, Path(target))
        schedule.items = [Item(next(iter(locations), None), Path(target) if target else None, resume)]
        return schedule
    _check_format(request, None)
    for location in locations:
        path = (folder or _beside(location.path)) / default_name(request, location)
        schedule.items.append(Item(location, path if write else None, resume))
    _check_clashes(schedule.items if schedule.several else [])
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder {folder} cannot be made: {error.strerror}") from error
    return schedule


def run_here(
    request: Request, schedule: Schedule, files: Files, progress: Callable[[float], None]
) -> Generator[Report, None, None]:
    """`progress` is told how many items are done, with the running one as a fraction."""

    def report_from(start: int, done: float) -> None:
        progress(start + done)

    for number, item in enumerate(schedule.items):
        compute = partial(compute_here, item, partial(report_from, number))
        yield (attempt if schedule.several else run_item)(request, item, files, compute)
