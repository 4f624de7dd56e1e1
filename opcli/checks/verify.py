"""Runs a port on the cases and judges it, and shrinks what it fails on."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from opcli.checks import conformance, traits
from opcli.checks.compare import compare_with_lod, principal
from opcli.checks.conformance import DIRECTIONS, PLAIN_TYPES, Conformance, answers, write_case
from opcli.checks.port import Failed, Port
from opcli.checks.problem import Problem
from opcli.checks.reference import reference
from opcli.checks.rounding import tolerances
from opcli.checks.shrink import shrunk
from opcli.checks.tolerance import Tolerance, Verdict
from opcli.errors import InputError
from opcli.host import threads
from opcli.interrupt import on_interrupt
from opcli.ops.case import Case
from opcli.ops.declare import Operator
from opcli.storage import output
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files
from opcli.storage.spelling import normal


class Selection(NamedTuple):
    grads: Sequence[bool]
    dtypes: Sequence[str]
    only: Sequence[str]
    """ATTRIBUTE=VALUE"""
    extensions: bool
    random: int
    seed: int
    compat: bool


@dataclass
class Outcome:
    case: str
    direction: str
    status: str = "passed"
    """`passed`, or else `wrong`, `crashed`, `timed out` or `no output`."""
    detail: str = ""
    stderr: str = ""
    tensors: list[Verdict] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)
    kept: str | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"


def _filter(operator: Operator, only: Sequence[str]) -> Callable[[Case], bool]:
    """Several values of one attribute are alternatives."""
    attributes = {normal(each.name): each for each in operator.attributes}
    wanted = dict[str, list[Any]]()
    for text in only:
        name, sign, value = text.partition("=")
        if not sign or not (attribute := attributes.get(normal(name.replace("-", "")))):
            known = ", ".join(each.name for each in operator.attributes) or "none"
            raise InputError(f"--only {text}: write it as ATTRIBUTE=VALUE. {operator.name} has: {known}")
        wanted.setdefault(attribute.name, []).append(attribute.parse(value, f"--only {attribute.name}"))

    def value_of(case: Case, name: str) -> Any:
        attribute = attributes[normal(name)]
        found = case.attrs.get(name, attribute.default)
        if found is None and attribute.type is bool:  # the tensors decide
            return bool(Problem(operator, case.tensors, case.attrs).bound(False).job.attrs[name])
        return found

    return lambda case: all(value_of(case, name) in values for name, values in wanted.items())


def select(operator: Operator, chosen: Selection) -> list[tuple[Conformance, bool]]:
    if True in chosen.grads and not operator.differentiated:
        raise InputError(f"{operator.name} has no gradient")
    is_wanted = _filter(operator, chosen.only)
    dtypes = chosen.dtypes or (() if chosen.extensions else PLAIN_TYPES)
    cases = [
        each
        for each in conformance.suite(operator, chosen.compat, dtypes)
        if chosen.extensions or not each.case.extension
    ]
    drawn = filter(is_wanted, islice(conformance.random_cases(operator, chosen.seed), 100 * chosen.random))
    for number, case in enumerate(islice(drawn, chosen.random)):
        types = conformance.in_types(operator, case, dtypes or PLAIN_TYPES, chosen.compat)
        cases.append(types[number % len(types)])
    if not (runs := [(each, grad) for each in cases if is_wanted(each.case) for grad in chosen.grads]):
        raise InputError(
            f"no case of {operator.name} has {' and '.join(chosen.only)}"
            + ("" if chosen.extensions else ". Try --extensions")
        )
    return runs


def _given(problem: Problem, grad: bool) -> Mapping[str, Any]:
    """A gradient also gets the forward results that Paddle's own takes."""
    forward = reference(problem, False) if grad and problem.operator.stored else {}
    return problem.inputs(grad) | {t.name: forward[t.name] for t in problem.operator.stored if t.name in forward}


def _verdicts(problem: Problem, grad: bool, path: Path) -> Iterator[Verdict]:
    expected = Arrays(reference(problem, grad))
    allowed = Arrays(tolerances(problem, grad))
    with Files() as files:
        actual = files.file(path)
        names = principal(expected)
        for name in names:
            each = allowed.tensor(name) if allowed.locate(name) else None
            yield from compare_with_lod(actual, expected, name, Tolerance(each=each), actual.single and len(names) == 1)


def judge(port: Port, name: str, problem: Problem, grad: bool) -> Outcome:
    outcome = Outcome(name, DIRECTIONS[grad])
    with tempfile.TemporaryDirectory(dir=port.folder, ignore_cleanup_errors=True) as folder:
        write_case(source := Path(folder, "input.h5"), name, problem, _given(problem, grad))
        try:
            path = port.run(source, outcome.direction)
        except Failed as failure:
            return replace(outcome, status=failure.status, detail=str(failure), stderr=failure.stderr)
        try:
            outcome.tensors = list(_verdicts(problem, grad, path))
        except InputError as error:
            return replace(outcome, status="no output", detail=str(error).replace(str(path), "its output"))
    if wrong := [verdict for verdict in outcome.tensors if not verdict.passed]:
        outcome.status = "wrong"
        outcome.detail = f"{wrong[0].name}: {wrong[0].explanation()}"
    return outcome


def _keep(port: Port, outcome: Outcome, problem: Problem, grad: bool, folder: Path) -> None:
    if outcome.status != "timed out":
        problem = shrunk(
            problem, grad, lambda smaller: judge(port, outcome.case, smaller, grad).status == outcome.status
        )
    path = folder / f"{outcome.case}-{outcome.direction}.h5"
    if path.exists():
        output.check_target(path, (), force=False, case=True)
    write_case(path, outcome.case, problem, {**_given(problem, grad), **answers(problem, [grad])})
    outcome.kept = str(path)


def verify(
    port: Port,
    runs: Sequence[tuple[Conformance, bool]],
    jobs: int,
    keep: Path | None,
    progress: Callable[[float], None],
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}

    def run(number: int) -> None:
        each, grad = runs[number]
        outcome = judge(port, each.name, problem := each.problem(), grad)
        outcome.traits = traits.of(problem, grad)
        if keep and not outcome.passed:
            _keep(port, outcome, problem, grad, keep)
        outcomes[number] = outcome
        progress(len(outcomes))

    with port, on_interrupt(port.close):
        threads.each(range(len(runs)), run, jobs)
    return [outcomes[number] for number in range(len(runs))]
