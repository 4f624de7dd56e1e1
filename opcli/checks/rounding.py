"""A tolerance for each entry of an operator's results: what rounding can explain there. It knows no operator.

The job is run again in float64 with each input moved by a seeded fraction of a unit of rounding. The spread of an
entry is then the size of the terms that it is made of, however they cancel. Equal values move alike, so ties hold.

A saturated result, such as sigmoid(z) − 1 at a large z, hardly moves, and yet an honest port gets it as a difference
of numbers near 1. So the job is also run with each input at 0, which shows the size that the entry has unsaturated.

A 16-bit port rounds between its steps too, so its entries may be off by a few such roundings of their terms. Its sums
must still be wide: that allowance does not grow with their length.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opcli.checks.problem import Problem
from opcli.checks.reference import exact, result_type
from opcli.checks.tolerance import RTOLS
from opcli.devices import open_device
from opcli.engine.prepare import Prepared, prepare
from opcli.engine.run.loop import run_job
from opcli.engine.run.results import layouts_of
from opcli.engine.run.tables import narrowed
from opcli.host import FLOAT64, Array, DType, Shape, is_float, memory, widened
from opcli.kernels import HUGE
from opcli.ops.case import Tensors
from opcli.ops.declare import Operator
from opcli.ops.job import Job
from opcli.ops.tensors import Kind, Tensor
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files
from opcli.storage.moved import as_stored
from opcli.storage.scratch import Scratch
from opcli.storage.sink import Sink
from opcli.storage.source import Access, ArraySource, Decoded, Linear, Source
from opcli.storage.spelling import PACKED_OFFSETS, level_name

Change = Callable[[str, Array], Array]
"""Gives an input, or some of its rows, in float64 and altered."""
TRIALS = 6
HALF_STEPS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
HALF_ROUNDINGS = 4
PIECE = 1 << 15  # entries that are worked on at a time, so that temporaries stay in the cache
IN_MEMORY = 32 << 20  # bytes; a larger envelope lies in a scratch file


def _moved(step: float, logs: Collection[str], trial: int, name: str, values: Array) -> Array:
    """Each value times 1 + u·step, where u in (−1, 1) is a hash of the value and the trial.

    A tensor among `logs` gets u·step added as well.
    """
    moved = np.array(widened(values), "f8", order="C")
    salt = np.uint64((trial + 1) * 0x9E3779B97F4A7C15 % 2**64 + sum(name.encode()))
    for start in range(0, moved.size, PIECE):
        piece = moved.reshape(-1)[start : start + PIECE]
        bits = np.abs(piece).view("u8") + salt
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            bits ^= bits >> np.uint64(29)
            bits *= np.uint64(multiplier)
        moves = bits.view("i8") * (step / 2**63)
        piece *= 1 + moves
        if name in logs:
            piece += np.copysign(1, piece) * moves
    return moved


def _zeroed(wanted: str, name: str, values: Array) -> Array:
    return np.zeros(values.shape) if name == wanted else widened(values).astype("f8")


def _scrambled(shrunk: Collection[str], scaled: Collection[str], trial: int, name: str, values: Array) -> Array:
    """Each entry times a random factor, so that terms which cancel by chance no longer do.

    For the tensors that are `shrunk`, it is 0 in the first trial, and small in the others.
    """
    values = widened(values).astype("f8")
    factors = np.random.default_rng([trial, *name.encode()]).uniform(-1, 1, values.shape)
    if name in shrunk:
        return np.nan_to_num(values, posinf=0, neginf=0) * factors * (trial / 8)
    return values * (1 + factors) if name in scaled else values


def _at_least_typical(rows: Array) -> Array:
    """Magnitudes, raised to the root mean square of their row."""
    sizes = np.where(np.abs(rows) < HUGE / 10, np.abs(rows), 0)
    return np.maximum(sizes, np.sqrt((sizes**2).mean(1, keepdims=True)))


class Envelope(Linear):
    """The tolerances of one result. It takes in the trials, and then reads as a tensor.

    It keeps three numbers for each entry: the plain result, its spread, and its largest unsaturated size.
    """

    def __init__(
        self, name: str, shape: Shape, rounding: "Rounding", declared: Tensor, folder: Path | None = None
    ) -> None:
        super().__init__(f"the tolerance of {name}", shape, FLOAT64)
        self._rounding = rounding
        self._declared = declared
        self._scratch = Scratch(self.label, folder) if folder and 3 * self.nbytes > IN_MEMORY else None
        memory.require(0 if self._scratch else 3 * self.nbytes, self.label)
        self._held = np.zeros((3, 0 if self._scratch else math.prod(shape)))

    def _offsets(self, first: int) -> list[int]:
        return [part * self.nbytes + first * FLOAT64.itemsize for part in range(3)]

    def _parts(self, first: int, count: int) -> list[Array]:
        if self._scratch:
            return [self._scratch.read(offset, (count,), FLOAT64) for offset in self._offsets(first)]
        return list(self._held[:, first : first + count])

    def note(self, kind: str, first: int, values: Array) -> None:
        """The entries from `first` on, of a trial of this kind."""
        if kind == "zeroed" and self._rounding.goes_by_rows and values.size:
            values = _at_least_typical(values.reshape(-1, self.shape[-1]))
        for start in range(0, values.size, PIECE):
            self._note_piece(kind, first + start, values.reshape(-1)[start : start + PIECE])

    def _note_piece(self, kind: str, first: int, values: Array) -> None:
        parts = plain, spread, unsaturated = self._parts(first, len(values))
        with np.errstate(all="ignore"):
            if kind == "plain":
                plain[:] = values
            elif kind == "moved":
                np.hypot(spread, np.nan_to_num(values - plain, posinf=0, neginf=0), out=spread)
            elif self._declared.numerics.cancels or self._rounding.is_paddles:
                np.maximum(unsaturated, np.abs(values), out=unsaturated, where=np.abs(values) < HUGE / 10)
        if self._scratch:
            for offset, part in zip(self._offsets(first), parts, strict=True):
                self._scratch.write(offset, part)

    def entries(self, first: int, count: int, access: Access) -> Array:
        plain, spread, unsaturated = self._parts(first, count)
        return self._rounding.tolerance(
            plain, spread, unsaturated + 1 if self._declared.numerics.is_log else unsaturated
        )


class Rounding:
    def __init__(self, job: Job) -> None:
        plan = job.plan
        floats = {name: slot for name, slot in plan.inputs.items() if slot.tensor.kind is Kind.FLOAT}
        forward = [slot for name, slot in floats.items() if any(name == each.name for each in plan.operator.inputs)]
        self.computed = plan.dtype
        self.step = 2.0 ** (-24 if plan.dtype.itemsize == 4 else -44)
        self.stored: DType = min((slot.dtype for slot in forward), key=lambda dtype: dtype.itemsize, default=plan.dtype)
        self.saturating = [slot.tensor.name for slot in forward if slot.tensor.numerics.saturates]
        self.logs = [slot.tensor.name for slot in forward if slot.tensor.numerics.is_log]
        self.differentiated = [slot.tensor.name for slot in forward if slot.tensor.grad]
        self.factors = [name for name in self.differentiated if name not in self.logs]
        """Each is a factor in the gradient of another."""
        self.is_paddles = plan.compat
        self.half_step = HALF_STEPS.get(self.stored.name, 0.0)
        self.count = 2 * TRIALS if self.half_step else TRIALS  # 16 bits leave less room for a poor estimate
        self.goes_by_rows = bool(self.half_step) and plan.grad and len(self.saturating) > 1
        """An entry that is small by chance, even unsaturated, may be off as much as the others in its row."""
        # A serial sum of n terms is off by about √n roundings of the whole.
        self.growth = max(math.sqrt(max(job.rows, *(slot.width for slot in floats.values()), 1)) / 16, 2)
        # A probability that is kept as its logarithm is off by a rounding of that, which is about log K.
        has_logs = plan.operator.loss and (plan.grad or plan.operator.outputs[0].numerics.is_log)
        self.log_size = math.log(max(plan["K"], 1)) if has_logs and "K" in plan.sizes else 0.0

    def trials(self) -> Iterator[tuple[str, Change]]:
        yield "plain", partial(_zeroed, "")
        yield from (("moved", partial(_moved, self.step, self.logs, trial)) for trial in range(self.count))
        yield from (("zeroed", partial(_zeroed, name)) for name in self.saturating)
        for kept in self.factors or [""] if len(self.saturating) > 1 else ():
            shrunk = [name for name in self.differentiated if name != kept]
            for trial in range(self.count // 3):
                yield "zeroed", partial(_scrambled, shrunk, self.saturating, trial)

    def tie_trials(self) -> Iterator[Change]:
        """Moves as large as a port's errors. A near tie goes the other way for a move, or else for its opposite."""
        step = RTOLS[self.computed.itemsize] + HALF_ROUNDINGS * self.half_step
        return (partial(_moved, sign * step, self.logs, trial) for trial in range(TRIALS) for sign in (1, -1))

    def tolerance(self, plain: Array, spread: Array, unsaturated: Array) -> Array:
        size = np.nan_to_num(np.abs(plain), posinf=0)
        terms = spread * (math.sqrt(3 / self.count) / self.step)
        allowed = RTOLS[self.computed.itemsize] * (size + self.growth * terms + unsaturated)
        allowed = np.minimum(allowed, np.finfo(self.computed).max / 2)
        if not self.half_step:
            return allowed + np.finfo(self.computed).tiny
        between_steps = (HALF_ROUNDINGS + self.log_size) * (terms + unsaturated) + self.log_size * size
        subnormal = 2.0**-24 if self.stored == np.float16 else np.finfo("f4").tiny
        allowed += RTOLS[2] * size + self.half_step * between_steps + HALF_ROUNDINGS * subnormal
        overflows = (size + allowed > np.finfo("f2").max) & (self.stored == np.float16)
        return np.where(overflows, np.inf, allowed)


def _declared(operator: Operator, grad: bool, name: str) -> Tensor:
    return next(tensor for tensor in operator.writes(grad) if tensor.name == name)


def allowances(problem: Problem, grad: bool) -> Mapping[str, Source]:
    """The tolerance of each entry of each float result, and of each integer one that a near tie can change.

    An infinite one lets any value pass.
    """
    rounding = Rounding(problem.bound(grad).job)
    floats = {name: value for name, value in problem.inputs(grad).items() if is_float(value.dtype)}
    declared = {tensor.name: tensor for tensor in problem.operator.writes(grad)}

    def evaluate(change: Change) -> Tensors:
        changed = {name: change(name, value) for name, value in floats.items()}
        return exact(problem.holding(changed), grad, result_type(problem))

    envelopes = dict[str, Envelope]()
    ranked: Tensors = {}
    for kind, change in rounding.trials():
        for name, values in evaluate(change).items():
            if is_float(values.dtype):
                if name not in envelopes:
                    envelopes[name] = Envelope(name, values.shape, rounding, declared[name])
                envelopes[name].note(kind, 0, np.ascontiguousarray(values))
            elif name in declared and declared[name].numerics.is_ranked:
                ranked.setdefault(name, values)
        if not envelopes:
            break
    ties = {name: np.zeros(values.shape) for name, values in ranked.items()}
    for results in map(evaluate, rounding.tie_trials() if ranked else ()):
        for name, values in ranked.items():
            ties[name][results[name] != values] = np.inf
    return {**envelopes, **{name: ArraySource(name, values) for name, values in ties.items()}}


def tolerances(problem: Problem, grad: bool) -> Tensors:
    """The `allowances` as arrays, in the results' type."""
    with np.errstate(over="ignore"):
        return {name: each.whole().astype(result_type(problem)) for name, each in allowances(problem, grad).items()}


class _Noting(Sink):
    def __init__(self, written: Mapping[str, Any], envelopes: Mapping[str, Envelope], kind: str) -> None:
        super().__init__(written)
        self._envelopes = envelopes
        self._kind = kind

    def write(self, name: str, start: int, rows: Array) -> None:
        if name in self._envelopes:
            self._envelopes[name].note(self._kind, start * self.layouts[name].width, rows)


def streamed_tolerances(prepared: Prepared, folder: Path) -> Mapping[str, Source]:
    """As `tolerances`, for a job of any size, from the CPU's kernels."""
    bound = prepared.bound
    job = bound.job
    envelopes = dict[str, Envelope]()
    operator = job.plan.operator
    rounding = Rounding(job)
    attrs = {a.name: job.attrs[a.name] for a in operator.attributes if a.from_files}
    request = replace(
        bound.request, flags=attrs, bindings=(), supplements=(), ignore=(), model=None, target_model=None, device="cpu"
    )
    checked = {tensor.name for tensor in operator.stored if tensor.kind is Kind.FLOAT}
    lod = {}
    if bound.lod:
        offsets = np.concatenate([[0], *(each[1:] for _, each in bound.lod[-1].windows())])
        lod[PACKED_OFFSETS[0] if job.plan.axes > 1 else level_name(operator.inputs[0].name, 0)] = offsets
    for kind, change in rounding.trials():
        inputs = {
            name: Decoded(as_stored(source), np.dtype("f8"), partial(change, name))
            if job.plan.inputs[name].tensor.kind is Kind.FLOAT
            else as_stored(source)
            for name, source in prepared.inputs.stored.items()
            if name not in checked
        }
        trial = narrowed(prepare(request, Arrays(inputs | lod), Files()).bound)
        for name, layout in layouts_of(trial).items():
            if is_float(layout.dtype) and name not in envelopes:
                envelopes[name] = Envelope(
                    name, layout.shape, rounding, _declared(operator, request.grad, name), folder
                )
        run_job(trial, open_device("cpu", request.threads), _Noting(layouts_of(trial), envelopes, kind), folder)
    return envelopes
