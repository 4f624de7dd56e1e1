"""One row of a benchmark: check, warm up, and time in turns with the peers."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import opcli
from opcli.bench import peers, verify
from opcli.bench.machine import Bandwidth
from opcli.bench.rigs import Rig
from opcli.bench.subjects import Subject
from opcli.checks.function import Function
from opcli.checks.problem import dense
from opcli.engine.batch.report import traffic
from opcli.engine.run import blocks, survey
from opcli.engine.run.blocks import Bound
from opcli.host import HALF_TYPES, Array
from opcli.host.clock import Clock
from opcli.kernels import HUGE
from opcli.ops.case import Tensors
from opcli.ops.job import counted
from opcli.ops.tensors import MASK

TURNS = 3
MOST_RUNS = 500
PEER_RTOL = 2e-3  # the peers' long float32 sums drift
HALF_PEER_ERROR = 0.05  # of the result's norm, for a peer that computes in 16 bits
HOPELESS = 3  # a way that takes this many times the peer's best is timed no further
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
    way: str = ""
    """The quickest of the peer's: eager or compiled."""
    problem: str = ""
    bandwidth_share: float | None = None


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
    kernel_seconds: float | None = None
    """On a GPU, the part of the call that the kernels take."""
    transfer_seconds: float | None = None
    """On a GPU, a call on arrays of the host."""
    bytes: dict[str, int] = field(default_factory=dict)
    rows_per_second: float | None = None
    gb_per_second: float | None = None
    bandwidth_share: float | None = None
    peers: dict[str, PeerRow] = field(default_factory=dict)
    baseline: str | None = None
    baseline_speedup: float | None = None

    def hold_against(self, limit: Bandwidth) -> None:
        contenders: list[Row | PeerRow] = [self, *self.peers.values()]
        for each in contenders:
            if each.timing:
                each.bandwidth_share = limit.floor(self.bytes["read"], self.bytes["written"]) / each.timing.seconds


def open_rig(device: str) -> Rig:
    if device == "cpu":
        return Rig()
    from opcli.bench.gpu import GpuRig

    return GpuRig()


def in_turns(timers: Sequence[Callable[[], float]], seconds: float) -> list[Timing]:
    """The machine's speed drifts, so each contender gets its `seconds` in several turns."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(TURNS):
        for timer, own in zip(timers, times, strict=True):
            time.sleep(SETTLE if len(timers) > 1 else 0)
            until = time.perf_counter() + seconds / TURNS
            for _ in range(MOST_RUNS):
                own.append(timer())
                if time.perf_counter() > until:
                    break
    quartiles = [statistics.quantiles(own, n=4, method="inclusive") for own in times]
    return [
        Timing(q[1], (q[2] - q[0]) / q[1] if q[1] else 0, len(own)) for q, own in zip(quartiles, times, strict=True)
    ]


@dataclass(frozen=True)
class Contest:
    rig: Rig
    device: str
    against: Sequence[str]
    seconds: float
    compiles: bool = True
    """torch.compile is among PyTorch's ways."""
    ports: Mapping[str, Function] = field(default_factory=dict)
    """The peers that are a user's functions."""

    def _ways(self, peer: str, subject: Subject, grad: bool, threads: int) -> Iterator[peers.Way]:
        if peer == "numpy":
            return peers.with_numpy(subject.problem, grad, threads)
        return peers.with_torch(subject.problem, grad, threads, self.device, self.compiles)

    def _contenders(self, row: Row, subject: Subject, ours: Tensors) -> Iterator[tuple[str, peers.Way]]:
        """The ways that give our results, and are worth timing. A peer that has none has a problem."""
        for peer in self.against:
            if peer in self.ports:
                problem, way = peers.with_port(self.ports[peer], subject.problem, row.direction == "grad")
                row.peers[peer] = PeerRow(problem=problem)
                yield from () if problem else [(peer, way)]
                continue
            right = []
            problem = ""
            for way in self._ways(peer, subject, row.direction == "grad", row.threads):
                pairs = zip(ours.items(), map(way.to_array, way.call()), strict=True)
                found = next(filter(None, (_difference(*own, theirs, row.dtype) for own, theirs in pairs)), "")
                right += [] if found else [(min(self.rig.time(way.call) for _ in range(2)), way)]
                problem = problem or found
            if problem and not right:
                row.peers[peer] = PeerRow(problem=problem)
            yield from ((peer, way) for spent, way in right if spent <= HOPELESS * min(each for each, _ in right))

    def measure(self, subject: Subject, grad: bool, threads: int) -> Row:
        rig = self.rig
        problem = subject.problem
        operator = problem.operator
        bound = problem.bound(grad)
        tensors = rig.place(problem.inputs(grad))
        plan = bound.job.plan
        settings = {name: value for name, value in problem.attrs.items() if value is not None}
        dtype = plan.inputs[next((t.name for t in operator.inputs if t.grad), operator.inputs[0].name)].dtype.name
        row = Row(operator.name, subject.name, "grad" if grad else "forward", subject.sizes, dtype, threads, settings)
        compat = "paddle" if problem.compat else None
        options: dict[str, Any] = {
            "grad": grad,
            "device": self.device,
            "threads": threads,
            "compat": compat,
            **settings,
        }

        def run(given: Tensors) -> Tensors:
            return opcli.run(operator.name, given, **options)

        with Clock() as clock:
            row.problem = verify.check(problem, grad, lambda changed: run(tensors | rig.place(changed)), self.device)
            results = run(tensors)
            call = partial(run, tensors)
        row.compile_seconds = clock.seconds["compile"]
        if row.problem:
            return row
        names = list(plan.outputs) if grad else [operator.differentiated or next(iter(plan.outputs))]
        ways = (
            list(self._contenders(row, subject, {name: dense(results, name) for name in names})) if self.against else []
        )
        del results
        calls: list[Callable[[], object]] = [call, *(way.call for _, way in ways)]
        call()
        row.timing, *others = in_turns([partial(rig.time, each) for each in calls], self.seconds)
        for (peer, way), timing in sorted(zip(ways, others, strict=True), key=lambda pair: -pair[1].seconds):
            row.peers[peer] = PeerRow(timing, timing.seconds / row.timing.seconds, way.name)
        if not rig.simulated:
            row.bytes = least_traffic(bound, rig.line)
            spent = row.timing.seconds
            row.rows_per_second = bound.job.rows / spent
            row.gb_per_second = sum(row.bytes.values()) / spent / 1e9
            row.kernel_seconds = rig.kernel_seconds(call)
            row.transfer_seconds = rig.transfer(problem.request(grad, self.device, threads), problem.inputs(grad))
        return row


def least_traffic(bound: Bound, line: int) -> dict[str, int]:
    """As a run reports it, less the rows that do not count and the rows of a table that are not used."""
    plan = bound.program
    indices = partial(blocks.of_indices, bound)
    written = traffic(bound._replace(job=survey.with_table_rows(plan, bound.job, indices)))["written"]
    job = survey.with_table_rows(plan, bound.job, indices, plan.inputs)
    live = job.rows
    if plan.operator.loss or MASK.name in plan:
        masks = (counted(block) if plan.operator.loss else block[MASK.name] for block in blocks.of_indices(bound))
        live = sum(map(np.count_nonzero, masks))
    return {"read": traffic(bound._replace(job=job), live / job.rows, line)["read"], "written": written}


def _difference(name: str, ours: Array, theirs: Array, dtype: str) -> str:
    if dtype not in HALF_TYPES or ours.shape != theirs.shape:
        return verify.difference(name, theirs, ours, PEER_RTOL)
    masked = abs(ours) >= HUGE / 2  # such an entry would drown all the others, and is infinite in float16
    if not np.array_equal(masked, abs(theirs) >= HUGE / 2):
        return f"{name}: it masks other entries"
    norm = max(float(np.linalg.norm(ours[~masked])), sys.float_info.min)
    error = float(np.linalg.norm(theirs[~masked] - ours[~masked])) / norm
    return "" if error <= HALF_PEER_ERROR else f"{name}: it is off by {error:.0%} of its norm"
