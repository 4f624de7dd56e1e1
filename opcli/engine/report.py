"""What a run did, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from opcli.engine import blocks, outputs
from opcli.engine.blocks import Bound
from opcli.engine.prepare import Prepared
from opcli.engine.totals import Loss
from opcli.host import Shape
from opcli.ops.declare import Kind, Role
from opcli.storage.sink import Layout
from opcli.storage.spelling import level_name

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
    """Or `up to date`, `skipped` or `refused`."""
    error: str | None = None
    device: str = ""
    threads: int = 0
    compat: str | None = None
    inputs: dict[str, Described] = field(default_factory=dict)
    outputs: dict[str, Described] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    blocks: int = 0
    bytes: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys((*PHASES, "total"), 0.0))
    loss: Loss | None = None


def layouts(bound: Bound) -> dict[str, Layout]:
    return outputs.layouts(bound.job, [level.sequences for level in bound.lod])


def traffic(bound: Bound, live: float = 1, line: int = CACHE_LINE) -> dict[str, int]:
    """The bytes that must be read and written. A picked entry costs a cache line, and a table's rows count once.

    `live` is the share of the data's rows that are no padding.
    """
    job, read = bound.job, sum(8 * (level.sequences + 1) for level in bound.lod)
    for name in bound.sources.keys() & {name for step in job.plan.steps for name in step.reads}:
        slot, source = job.plan.inputs[name], bound.sources[name]
        rows: float = job.rows_held(source.rows) if slot.tensor.role is Role.TABLE else source.rows
        rows *= live if slot.tensor.role is Role.ROW and slot.tensor.kind is Kind.FLOAT else 1
        read += int(rows * min(source.row_bytes, blocks.picks(job, slot) * line))
    fetched = sum(source.fetched() for source in bound.sources.values())
    written = sum(layout.nbytes for layout in layouts(bound).values())
    return {"read": read, "written": written} | ({"fetched": fetched} if fetched else {})


def describe(prepared: Prepared, bound: Bound, report: Report) -> None:
    data = bound.job.plan.operator.inputs[0].name
    shown = {
        **bound.sources,
        **prepared.stored,
        **{level_name(data, at): level.source for at, level in enumerate(bound.lod)},
    }
    report.inputs = {name: Described(source.shape, source.dtype.name, source.label) for name, source in shown.items()}
    report.outputs = {name: Described(layout.shape, layout.dtype.name) for name, layout in layouts(bound).items()}
    report.attributes = {
        name: {"value": value, "from": origin}
        for name, (value, origin) in prepared.settings.items()
        if value is not None
    }
    report.ignored, report.bytes = prepared.unused_tensors + prepared.unused_attributes, traffic(bound)
