"""What a run did, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Any

from opcli.engine.plan import Plan
from opcli.host import Shape
from opcli.ops.declare import Role

CACHE_LINE = 64
PHASES = "read", "compile", "kernel", "write"


@dataclass(frozen=True)
class Loss:
    rows: int = 0
    sum: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.rows + other.rows, self.sum + other.sum)

    def figures(self) -> dict[str, float]:
        mean = self.sum / self.rows if self.rows else math.nan
        return {
            "rows": self.rows,
            "sum": self.sum,
            "mean": mean,
            "perplexity": math.inf if mean > 709 else math.exp(mean),
        }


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


def traffic(plan: Plan) -> dict[str, int]:
    """The bytes that must be read and written. A picked entry costs a cache line, and a table's rows count once."""
    job, read = plan.job, sum(8 * (level.sequences + 1) for level in plan.lod)
    for name, given in plan.inputs.items():
        row_bytes = min(given.source.row_bytes, job.picks.get(name, math.inf) * CACHE_LINE)
        narrowed = given.tensor.role is Role.TABLE and job.table_rows is not None
        rows = job.rows_held(given.tensor.shape.split()[0]) if narrowed else given.source.rows
        read += int(rows * row_bytes) if name not in job.unread or (job.recomputed and given.tensor.grad) else 0
    fetched = sum(given.source.fetched() for given in plan.inputs.values())
    written = sum(layout.nbytes for layout in plan.layouts().values())
    return {"read": read, "written": written} | ({"fetched": fetched} if fetched else {})


def describe(plan: Plan, report: Report) -> None:
    for name, given in plan.inputs.items():
        report.inputs[name] = Described(given.source.shape, given.source.dtype.name, given.source.label)
        for at, level in enumerate(plan.lod if given.tensor.lod else ()):
            report.inputs[f"{name}@LOD{at}"] = Described(level.source.shape, level.source.dtype.name, level.label)
    report.outputs = {name: Described(layout.shape, layout.dtype.name) for name, layout in plan.layouts().items()}
    report.attributes = {
        name: {"value": value, "from": origin} for name, (value, origin) in plan.settings.items() if value is not None
    }
    report.ignored, report.bytes = plan.ignored, traffic(plan)
