"""One row of a benchmark: check, warm up, and time in turns with the peers."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from opcli.bench import peers, verify
from opcli.bench.machine import Bandwidth
from opcli.bench.rigs import Rig
from opcli.bench.subjects import Subject
from opcli.checks.differences import dense
from opcli.engine.in_memory import BUDGET
from opcli.engine.report import traffic
from opcli.engine.request import Request
from opcli.ops.declare import GRAD

TURNS, MOST_RUNS = 3, 500
PEER_RTOL = 2e-3  # the peers' long float32 sums drift
SETTLE = 0.02  # seconds for another library's threads to stop spinning


@dataclass
class Timing:
    seconds: float
    """The median."""
    spread: float
    """The interquartile range, as a share of the median."""
    runs: int


@dataclass
class PeerRow:
    timing: Timing | None = None
    speedup: float | None = None
    problem: str = ""


@dataclass
class Row:
    operator: str
    workload: str
    direction: str
    sizes: dict[str, int]
    dtype: str
    threads: int
    attributes: dict[str, object]
    problem: str = ""
    """A wrong result is not timed."""
    timing: Timing | None = None
    compile_seconds: float = 0.0
    transfer_seconds: float | None = None
    bytes: dict[str, int] = field(default_factory=dict)
    rows_per_second: float | None = None
    gb_per_second: float | None = None
    bandwidth_share: float | None = None
    peers: dict[str, PeerRow] = field(default_factory=dict)
    baseline: str | None = None
    baseline_speedup: float | None = None

    def hold_against(self, limit: Bandwidth) -> None:
        if self.timing:
            self.bandwidth_share = limit.floor(self.bytes["read"], self.bytes["written"]) / self.timing.seconds


def in_turns(timers: Sequence[Callable[[], float]], flush: Callable[[], None], seconds: float) -> list[Timing]:
    """The machine's speed drifts, so each contender gets its `seconds` in several turns."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(TURNS):
        for timer, own in zip(timers, times, strict=True):
            time.sleep(SETTLE if len(timers) > 1 else 0)
            until = time.perf_counter() + seconds / TURNS
            for _ in range(MOST_RUNS):
                flush()
                own.append(timer())
                if time.perf_counter() > until:
                    break
    quartiles = [statistics.quantiles(own, n=4, method="inclusive") for own in times]
    return [
        Timing(q[1], (q[2] - q[0]) / q[1] if q[1] else 0, len(own)) for q, own in zip(quartiles, times, strict=True)
    ]


def measure(rig: Rig, request: Request, subject: Subject, against: Sequence[str], seconds: float) -> Row:
    operator, grad, plan = subject.operator, request.grad, subject.plan(request.grad)
    request = replace(request, flags=subject.attrs, bindings=(), supplements=(), ignore=(), memory=BUDGET)
    tensors = {name: value for name, value in subject.tensors.items() if grad or not name.endswith(GRAD)}
    settings = {name: value for name, value in subject.attrs.items() if value is not None}
    dtype = plan.layout(plan.outputs[0]).dtype if not operator.differentiated else plan.job.dtype
    row = Row(
        operator.name,
        subject.name,
        "grad" if grad else "forward",
        subject.sizes,
        dtype.name,
        request.thread_count,
        settings,
    )
    rig.compiling = 0.0
    row.problem = verify.check(subject, grad, bool(request.compat), lambda given: rig.run(request, given))
    if row.problem:
        return row
    results, row.compile_seconds = rig.run(request, tensors), rig.compiling
    names = [tensor.name for tensor in plan.outputs] if grad else [operator.differentiated or plan.outputs[0].name]
    timers = {"": rig.timer(request, tensors)}
    for name in against:
        if contender := peers.contender(name, subject, grad, request.thread_count, request.device):
            pairs = zip(names, contender.results(), strict=True)
            problems = (verify.difference(n, theirs, dense(results, n, len(theirs)), PEER_RTOL) for n, theirs in pairs)
            row.peers[name] = PeerRow(problem=next(filter(None, problems), ""))
            timers |= {} if row.peers[name].problem else {name: contender.timed}
    plan.job.table_rows = next((value for name, value in results.items() if name.endswith("@ROWS")), None)
    del results
    timers[""]()
    row.timing, *others = in_turns(list(timers.values()), rig.flush, seconds)
    for name, timing in zip(list(timers)[1:], others, strict=True):
        row.peers[name] = PeerRow(timing, timing.seconds / row.timing.seconds)
    if not rig.simulated:
        row.bytes, spent = traffic(plan), row.timing.seconds
        row.rows_per_second, row.gb_per_second = plan.rows / spent, sum(row.bytes.values()) / spent / 1e9
        row.transfer_seconds = rig.transfer(request, tensors)
    return row
