"""From one input file to one output file."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opcli.devices import open_device
from opcli.engine import tables
from opcli.engine.bind import Binding
from opcli.engine.execute import Execution, Progress
from opcli.engine.plan import Plan, make_plan
from opcli.engine.report import PHASES, Loss, Report, describe
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host.clock import Clock
from opcli.storage import output
from opcli.storage.files import Files, Location
from opcli.storage.sink import Sink
from opcli.version import FORMAT, VERSION


@dataclass(frozen=True)
class Task:
    input: Location | None
    output: Path | None
    resume: bool = False


def default_name(request: Request, location: Location) -> str:
    """`in.h5:/step_1` gives `in.step_1.sample-logits.h5`."""
    path = location.path
    parts = [path.stem, *filter(None, location.inside.split("/")), request.name + "-grad" * request.grad]
    return ".".join(parts) + (".npz" if path.suffix.lower() == ".npz" else ".h5")


def plan_for(request: Request, location: Location | None, files: Files, clock: Clock | None = None) -> Plan:
    return make_plan(Binding(request, files.container(location, shared=False) if location else None, files), clock)


def _stamp(plan: Plan, location: Location | None) -> str:
    """A digest of all that the result depends on. Files count by their size and time of change."""
    request, sources = plan.request, [given.source for given in plan.inputs.values()]
    files = sorted((os.path.realpath(path), (s := path.stat()).st_size, s.st_mtime_ns) for path in plan.files)
    asked = (
        request.name,
        request.grad,
        request.grad_ones,
        request.compat,
        request.device,
        location and location.inside,
    )
    bound = [(binding.partition("=")[0], os.path.basename(binding)) for binding in request.bindings]
    tensors = [(name, source.shape, source.version()) for name, source in zip(plan.inputs, sources, strict=True)]
    order = [os.path.basename(text) for text in request.supplements], sorted(request.ignore)
    return hashlib.sha256(repr((VERSION, files, asked, bound, order, tensors, plan.job.attrs)).encode()).hexdigest()[
        :32
    ]


def _record(plan: Plan, stamp: str) -> dict[str, Any]:
    used = {name: value for name, value in plan.job.attrs.items() if value is not None}
    return {
        "opcli_format": FORMAT,
        "opcli_version": VERSION,
        "opcli_tensors": ",".join(plan.layouts()),
        "opcli_stamp": stamp,
        "operator": plan.request.name,
        "compat": plan.request.compat or "none",
        **{name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in used.items()},
    }


def _stored_loss(path: Path, name: str) -> Loss:
    with Files() as files, np.errstate(all="ignore"):
        source = files.file(path).tensor(name)
        return Loss(source.rows, sum(float(rows.sum(dtype=np.float64)) for _, rows in source.windows()))


def run_task(request: Request, task: Task, files: Files, progress: Progress | None = None) -> Report:
    clock, path = Clock(), task.output
    report = Report(request.name, request.grad, task.input and str(task.input), path and str(path))  # type: ignore[arg-type]
    report.threads, report.compat = request.thread_count, request.compat
    loss = "" if request.grad else request.operator.loss
    with clock.phase("read"):
        plan = plan_for(request, task.input, files, clock)
        stamp = _stamp(plan, task.input)
    if path:
        with clock.phase("write"):
            found = output.state(path)
            output.check_target(path, plan.files, request.force)
        if task.resume and output.read_record(path).get("opcli_stamp") == stamp:
            with contextlib.suppress(InputError):
                report.loss = _stored_loss(path, loss) if loss else None
                report.status, report.device = "up to date", request.device
                return report
    device = open_device(request.device, report.threads, clock)
    with device.guard():
        with clock.phase("read"):
            tables.narrow(plan)
        layouts = plan.layouts()
        writing = output.writing(path, layouts, _record(plan, stamp)) if path else contextlib.nullcontext(Sink({}))
        with clock.phase("write"), writing as sink:
            execution = Execution(plan, device, sink, progress)
            execution.loss, execution.folder = loss, path and path.parent
            execution.run()
            if path and output.state(path) != found:  # something else has taken the name meanwhile
                output.check_target(path, plan.files, request.force)
    describe(plan, report)
    if task.input and task.input.inside:
        files.container(task.input, shared=False).release()
    report.device, report.blocks = device.name, execution.blocks
    report.loss = Loss(plan.rows, execution.loss_sum) if loss else None
    report.seconds = {phase: clock.seconds[phase] for phase in PHASES} | device.seconds() | {"total": clock.total()}
    return report
