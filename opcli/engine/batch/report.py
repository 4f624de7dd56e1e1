"""What a run did, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opcli.engine.bind.labels import is_named
from opcli.engine.prepare import Prepared
from opcli.engine.request import Request
from opcli.engine.run import blocks, results
from opcli.engine.run.blocks import Bound
from opcli.engine.run.loop import Outcome
from opcli.errors import InputError
from opcli.host import Shape
from opcli.ops.tensors import Kind, Role
from opcli.ops.totals import Loss
from opcli.storage.moved import as_stored
from opcli.storage.spelling import level_name
from opcli.storage.urls import redacted

CACHE_LINE = 64
PHASES = "read", "compile", "kernel", "write"


@dataclass(frozen=True)
class Described:
    shape: Shape
    dtype: str
    source: str = ""


@dataclass
class Report:
    operator: str
    grad: bool
    input: str | None
    output: str | None = None
    status: str = "done"
    """`done`, `up to date`, `skipped` or `refused`."""
    error: str | None = None
    device: str = ""
    threads: int = 0
    compat: str | None = None
    inputs: dict[str, Described] = field(default_factory=dict)
    outputs: dict[str, Described] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    blocks: int = 0
    parts: int = 1
    bytes: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys((*PHASES, "total"), 0.0))
    loss: Loss | None = None


def refused(request: Request, source: object, error: BaseException) -> Report:
    text = error.for_command_line() if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    name = redacted(str(source))
    text = text if source is None or name.partition(":")[0] in text else f"{name}: {text}"
    return Report(request.name, request.grad, name, status="refused", error=text, device=request.device)


def traffic(bound: Bound, live: float = 1, line: int = CACHE_LINE) -> dict[str, int]:
    """The bytes that must be read and written. A picked entry costs a cache line, and a table's rows count once.

    `live` is the share of the data's rows that are no padding.
    """
    read = sum(8 * (level.sequences + 1) for level in bound.lod)
    for name, slot in bound.program.whole.reads.items():
        source = bound.sources[name]
        rows: float = bound.job.rows_held(name) if slot.tensor.role is Role.TABLE else source.rows
        if slot.tensor.role is Role.ROW and slot.tensor.kind is Kind.FLOAT:
            rows *= live
        read += int(rows * min(source.row_bytes, blocks.picks(bound.job, slot) * line))
    written = sum(layout.nbytes for layout in results.layouts_of(bound).values())
    return {"read": read, "written": written}


def reported_loss(prepared: Prepared, loss: Loss) -> Loss | None:
    """A loss over the stand-ins, which hold only sampled classes, is no likelihood."""
    inputs, bound = prepared
    stand_ins = bound.request.operator.stand_ins
    is_sampled = any(is_named(inputs.members.get(name), stand_in) for name, stand_in in stand_ins.items())
    return (
        replace(loss, is_likelihood=bound.program.is_likelihood and not is_sampled) if bound.request.has_loss else None
    )


def describe(prepared: Prepared, outcome: Outcome, report: Report) -> None:
    inputs, bound = prepared
    program = bound.program
    levels = {level_name(program.operator.inputs[0].name, at): level.source for at, level in enumerate(bound.lod)}
    for name, source in {**inputs.stored, **levels}.items():
        report.inputs[name] = Described(as_stored(source).shape, source.dtype.name, source.label)
    report.outputs = {name: Described(each.shape, each.dtype.name) for name, each in results.layouts_of(bound).items()}
    for name, (given, origin) in inputs.settings.items():
        value = bound.job.attrs[name]
        if origin == "default" and value is not given and (value or name in program.derived):
            origin = "labels" if name in program.derived else "tensors"
        if value is not None:
            report.attributes[name] = {"value": value, "from": origin}
    report.ignored = [
        name for name in (*inputs.unused_tensors, *inputs.unused_attributes) if name not in bound.request.carry
    ]
    report.bytes = traffic(bound) | ({"fetched": outcome.fetched} if outcome.fetched else {})
    report.device = outcome.device
    report.threads = outcome.threads
    report.blocks = outcome.blocks
    report.parts = outcome.parts
    report.loss = reported_loss(prepared, outcome.loss)


def total_of(reports: Sequence[Report], has_loss: bool) -> dict[str, object]:
    statuses = [report.status for report in reports]
    loss = sum((report.loss for report in reports if report.loss), Loss()).figures() if has_loss else {}
    if "first_not_finite" in loss:
        loss["first_not_finite_in"] = next(report.input for report in reports if report.loss and report.loss.first_bad)
    counts = {each.replace(" ", "_"): statuses.count(each) for each in ("done", "up to date", "skipped", "refused")}
    return {**loss, "complete": "refused" not in statuses, **counts}
