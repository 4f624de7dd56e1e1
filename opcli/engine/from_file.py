"""From one input file to one output file."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opcli.devices import open_device
from opcli.engine.bind import Binding
from opcli.engine.prepare import Prepared, prepare, with_table_rows
from opcli.engine.report import PHASES, Report, describe, layouts
from opcli.engine.request import Request
from opcli.engine.stream import Progress, Stream
from opcli.engine.totals import Loss
from opcli.errors import InputError
from opcli.host.clock import Clock, phase
from opcli.storage import output
from opcli.storage.files import Files, Location, stem
from opcli.storage.sink import CHECKSUM, COUNTED_ROWS, Sink, word_sum
from opcli.version import FORMAT, VERSION


class Task(NamedTuple):
    input: Location | None
    output: Path | None
    resume: bool = False


def default_name(request: Request, location: Location) -> str:
    """`in.h5:/step_1` gives `in.step_1.sample-logits.h5`."""
    parts = [stem(location.path), *filter(None, location.inside.split("/")), request.name + "-grad" * request.grad]
    return ".".join(parts) + (".npz" if location.path.suffix.lower() == ".npz" else ".h5")


def prepare_file(request: Request, location: Location | None, files: Files) -> Prepared:
    with files.blaming_changes():
        return prepare(Binding(request, files.container(location, shared=False) if location else None, files))


def _stamp(prepared: Prepared) -> str:
    """A digest of all that the result comes from, as it was when it was opened."""
    request, job = prepared.bound.request, prepared.bound.job

    def place(name: str) -> object:
        """Its file and its path there, however the user spelt them."""
        if (member := prepared.members.get(name)) is None:
            return None
        version, root = member.container.version, member.container
        while root.parent:
            root = root.parent
        return version and version.state, member.container.label.removeprefix(root.label), member.name

    files = sorted({(os.path.realpath(version.path), version.state) for version in prepared.files})
    tensors = [
        (name, source.shape, source.dtype.name, source.remote_version()) for name, source in prepared.stored.items()
    ]
    places = (
        [(name, place(name)) for name in sorted(prepared.members)],
        [level.form.name for level in prepared.bound.lod],
    )
    asked = request.name, request.grad, request.grad_ones, request.compat, request.device, sorted(request.ignore)
    return hashlib.sha256(repr((VERSION, files, asked, places, tensors, job.attrs)).encode()).hexdigest()[:32]


def _record(prepared: Prepared, names: list[str], stamp: str) -> dict[str, Any]:
    request, used = (
        prepared.bound.request,
        {name: value for name, value in prepared.bound.job.attrs.items() if value is not None},
    )
    return {
        "opcli_format": FORMAT,
        "opcli_version": VERSION,
        "opcli_tensors": ",".join(names),
        "opcli_stamp": stamp,
        "operator": request.name,
        "compat": request.compat or "none",
        **{name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in used.items()},
    }


def _up_to_date(path: Path, stamp: str, loss: str) -> Loss | None:
    """The loss of an output that has this stamp and is whole. A power cut may leave its name without its data."""
    record = output.read_record(path)
    if record.get("opcli_stamp") != stamp:
        return None
    with contextlib.suppress(InputError), Files() as files:
        checksum, total = 0, Loss(record[COUNTED_ROWS])
        for name in record["opcli_tensors"].split(","):
            source = files.file(path).tensor(name)
            for first, values in source.windows():
                checksum += word_sum(values)
                total += Loss.of(values, 0, first, source.shape[:-1]) if name == loss else Loss()
        return total if checksum % 2**63 == record[CHECKSUM] else None
    return None


@contextlib.contextmanager
def _writing(prepared: Prepared, path: Path | None, written: dict[str, Any], stamp: str) -> Iterator[Sink]:
    """The output appears only if no file has changed meanwhile, and nothing else has taken its name."""
    found = path and output.state(path)
    with (
        output.writing(path, written, _record(prepared, list(written), stamp))
        if path
        else contextlib.nullcontext(Sink({})) as sink
    ):
        yield sink
        for version in prepared.files:
            version.check()
        if path and output.state(path) != found:
            output.check_target(path, [version.path for version in prepared.files], prepared.bound.request.force)


def run_task(request: Request, task: Task, files: Files, progress: Progress | None = None) -> Report:
    path, loss = task.output, "" if request.grad else request.operator.loss
    report = Report(request.name, request.grad, task.input and str(task.input), path and str(path))  # type: ignore[arg-type]
    report.threads, report.compat, report.device = request.thread_count, request.compat, request.device
    with Clock() as clock, files.blaming_changes():
        with phase("read"):
            prepared = prepare_file(request, task.input, files)
            stamp = _stamp(prepared)
        with phase("write"):
            if path:
                output.check_target(path, [version.path for version in prepared.files], request.force)
            if path and task.resume and (total := _up_to_date(path, stamp, loss)) is not None:
                report.status, report.loss = "up to date", total if loss else None
                return report
        with phase("read"):
            bound = with_table_rows(prepared.bound)
        device = open_device(request.device, report.threads)
        stream = Stream(bound, device, path and path.parent, progress)
        with device, phase("write"), _writing(prepared, path, layouts(bound), stamp) as sink:
            total = stream.run(sink, totals=bool(loss))
            sink.totals[COUNTED_ROWS] = total.rows
    describe(prepared, bound, report)
    if task.input and task.input.inside:
        files.container(task.input, shared=False).release()
    report.device, report.blocks, report.loss = device.name, stream.blocks, total if loss else None
    report.seconds = {name: clock.seconds[name] for name in PHASES} | device.seconds() | {"total": clock.total()}
    return report
