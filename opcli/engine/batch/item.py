"""From one input file to one output file."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from opcli.devices import open_device
from opcli.engine.batch.report import PHASES, Report, describe, refused, reported_loss
from opcli.engine.prepare import Prepared, prepare
from opcli.engine.request import Request
from opcli.engine.run import results
from opcli.engine.run.loop import Outcome, Progress, run_job
from opcli.errors import InputError
from opcli.host.clock import Clock, phase
from opcli.ops.job import Job
from opcli.ops.totals import Loss
from opcli.storage import output
from opcli.storage.files import Files, Location
from opcli.storage.sink import CHECKSUM, COUNTED_ROWS, Contents, Sink, word_sum
from opcli.version import VERSION

Compute = Callable[[Prepared, Sink], Outcome]
"""Computes a job into a sink, here or on a cluster."""


class Item(NamedTuple):
    """One input of a batch."""

    input: Location | None
    output: Path | None
    resume: bool = False

    @property
    def folder(self) -> Path | None:
        """Where the output is written, and large scratch files with it."""
        return Path(os.path.realpath(self.output)).parent if self.output else None


def prepare_file(request: Request, location: Location | None, files: Files) -> Prepared:
    with files.blaming_changes():
        return prepare(request, files.container(location, shared=False) if location else None, files)


def digest(prepared: Prepared) -> str:
    """A digest of all that the result comes from, as it was when it was opened."""
    inputs = prepared.inputs
    request = prepared.bound.request
    job = prepared.bound.job
    places = []
    for container, name in (*inputs.members.values(), *inputs.lod_members):
        path_in_file = container.label.removeprefix(container.root.label)  # however the user spelt the file
        places.append((container.version and container.version.state, path_in_file, name))
    files = sorted({(os.path.realpath(version.path), version.state) for version in inputs.files})
    tensors = [(name, each.shape, each.dtype.name, each.remote_versions()) for name, each in inputs.stored.items()]
    asked = (
        request.name,
        request.grad_ones,
        request.compat,
        request.device,
        sorted(request.ignore),
        request.carry,
        *job.plan.outputs,
    )
    forms = [level.form.name for level in inputs.lod]
    return hashlib.sha256(repr((VERSION, files, asked, places, forms, tensors, job.attrs)).encode()).hexdigest()[:32]


def _stamp(prepared: Prepared) -> str:
    """A server that names no version may have another at any time, so then no run is like an earlier one."""
    is_known = all(tag for source in prepared.inputs.stored.values() for _, tag in source.remote_versions())
    return digest(prepared) if is_known else os.urandom(16).hex()


def _up_to_date(path: Path, stamp: str, job: Job) -> Loss | None:
    """The loss of an output that has this stamp and is whole. A power cut may leave its name without its data."""
    record = output.read_record(path)
    if record.get("opcli_stamp") != stamp:
        return None
    with contextlib.suppress(InputError), Files() as files:
        checksum = 0
        total = Loss(record[COUNTED_ROWS])
        for name in record["opcli_tensors"].split(","):
            source = files.file(path).tensor(name)
            for first, values in source.windows():
                checksum += word_sum(values)
                total += Loss.of(job.plan.operator, {name: values}, first, job.lead)
        return total if checksum % 2**63 == record[CHECKSUM] else None
    return None


def _contents(prepared: Prepared, path: Path, stamp: str) -> Contents:
    bound = prepared.bound
    layouts = results.layouts_of(bound)
    frame = None
    if output.is_table(path):
        from opcli.engine.batch.columns import frame_of

        frame = frame_of(prepared)
        layouts = {name: layouts[name] for name in frame.results}
    record = output.make_record(bound.request.name, bound.program.compat, bound.job.attrs, layouts)
    record |= {output.CARRIED: json.dumps(list(frame.carried))} if frame else {}
    return Contents(layouts, record | {"opcli_stamp": stamp}, frame)


@contextlib.contextmanager
def _writing(prepared: Prepared, path: Path | None, stamp: str) -> Iterator[Sink]:
    """The output appears only if no file has changed meanwhile, and nothing else has taken its name."""
    versions = prepared.inputs.files
    found = path and output.state(path)

    def check() -> None:
        for version in versions:
            version.check()
        if path and output.state(path) != found:
            output.check_target(path, [version.path for version in versions], prepared.bound.request.force)

    if path:
        with output.writing(path, _contents(prepared, path, stamp), check) as sink:
            yield sink
    else:
        yield Sink({})
        check()


def compute_here(item: Item, progress: Progress | None, prepared: Prepared, sink: Sink) -> Outcome:
    request = prepared.bound.request
    with (device := open_device(request.device, request.thread_count)):
        return run_job(prepared.bound, device, sink, item.folder, progress)


def run_item(request: Request, item: Item, files: Files, compute: Compute | None = None) -> Report:
    path = item.output
    report = Report(request.name, request.grad, str(item.input) if item.input else None, str(path) if path else None)
    report.threads = request.thread_count
    report.compat = request.compat
    report.device = request.device
    with Clock() as clock, files.blaming_changes():
        with phase("read"):
            prepared = prepare_file(request, item.input, files)
            stamp = _stamp(prepared)
        with phase("write"):
            if path:
                output.check_target(path, [version.path for version in prepared.inputs.files], request.force)
            if path and item.resume and (total := _up_to_date(path, stamp, prepared.bound.job)):
                report.status = "up to date"
                report.loss = reported_loss(prepared, total)
                return report
        with phase("read"):
            prepared = prepared.narrowed()
        with phase("write"), _writing(prepared, path, stamp) as sink:
            outcome = (compute or partial(compute_here, item, None))(prepared, sink)
            sink.totals[COUNTED_ROWS] = outcome.loss.rows
    describe(prepared, outcome, report)
    if item.input and item.input.inside:
        files.container(item.input, shared=False).release()
    report.seconds = {name: clock.seconds[name] for name in PHASES} | outcome.seconds | {"total": clock.total()}
    return report


def attempt(request: Request, item: Item, files: Files, compute: Compute) -> Report:
    try:
        return run_item(request, item, files, compute)
    except Exception as error:
        return refused(request, item.input, error)
