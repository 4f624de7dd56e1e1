"""Holds a port's answer to one problem against the expected results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from opcli.checks.compare import compare_lod, compare_member, principal
from opcli.checks.conformance import DIRECTIONS
from opcli.checks.function import Failed
from opcli.checks.port import Port, Question
from opcli.checks.problem import Problem
from opcli.checks.reference import reference
from opcli.checks.rounding import allowances
from opcli.checks.tolerance import Tolerance, Verdict
from opcli.host import FLOAT64, Array, is_float
from opcli.storage.arrays import Arrays
from opcli.storage.container import Container
from opcli.storage.members import answering
from opcli.storage.source import Access, Linear, Source, flat


@dataclass
class Outcome:
    case: str
    direction: str
    status: str = "passed"
    """`passed`, or else `wrong`, `crashed`, `timed out` or `no output`."""
    detail: str = ""
    stderr: str = ""
    tensors: list[Verdict] = field(default_factory=list)
    expected_to_fail: bool = False
    traits: dict[str, Any] = field(default_factory=dict)
    kept: str | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def is_as_expected(self) -> bool:
        return self.passed != self.expected_to_fail


class _Allowed(Linear):
    """A result's tolerances. They take many runs, so they are worked out only once an entry differs."""

    def __init__(self, name: str, expected: Array, allowed: Callable[[], Mapping[str, Source]], factor: float) -> None:
        super().__init__(name, expected.shape, FLOAT64)
        self._allowed = allowed
        self._factor = factor

    def entries(self, first: int, count: int, access: Access) -> Array:
        return flat(self._allowed()[self.label]).read(first, first + count) * self._factor


def question(name: str, problem: Problem, grad: bool) -> Question:
    """A gradient also gets the forward results that Paddle's own takes."""
    forward = reference(problem, False) if grad and problem.operator.stored else {}
    stored = {tensor.name: forward[tensor.name] for tensor in problem.operator.stored if tensor.name in forward}
    return Question(name, problem, problem.inputs(grad) | stored, grad)


def _is_paddles_shape(actual: Container, name: str, shape: Array) -> bool:
    """Paddle keeps a shape in an empty tensor, which has those axes and one more."""
    return any(actual.tensor(member).shape == (*shape.tolist(), 0) for member in answering(actual, [name]))


def _verdicts(actual: Container, problem: Problem, grad: bool, factor: float) -> Iterator[Verdict]:
    results = reference(problem, grad)
    expected = Arrays(results)
    allowed = cache(partial(allowances, problem, grad))
    declared = {tensor.name: tensor for tensor in problem.operator.writes(grad)}
    names = principal(expected)
    for name in names:
        if declared[name].shape == "*" and _is_paddles_shape(actual, name, results[name]):
            continue
        is_exact = not is_float(results[name].dtype) and not declared[name].numerics.is_ranked
        tolerance = Tolerance(each=None if is_exact else _Allowed(name, results[name], allowed, factor))
        verdict, member = compare_member(actual, expected, name, tolerance, actual.single and len(names) == 1)
        if member and not verdict.problem and not is_float(results[name].dtype):
            dtype = actual.tensor(member).dtype
            verdict.problem = "" if dtype.kind in "iu" else f"it is {dtype.name}, and must be of an integer type"
        yield verdict
        if member and not verdict.problem:
            yield from compare_lod(actual, member, expected, name, may_be_missing=True)


def judge(port: Port, asked: Question, factor: float = 1) -> Outcome:
    """`factor` multiplies the tolerances."""
    outcome = Outcome(asked.name, DIRECTIONS[asked.grad])
    try:
        with port.answering(asked) as actual:
            outcome.tensors = list(_verdicts(actual, asked.problem, asked.grad, factor))
    except Failed as failure:
        return replace(outcome, status=failure.status, detail=failure.detail, stderr=failure.stderr)
    if wrong := [verdict for verdict in outcome.tensors if not verdict.passed]:
        outcome.status = "wrong"
        outcome.detail = f"{wrong[0].name}: {wrong[0].explanation()}"
    return outcome
