"""Runs a port on the cases and judges it, and shrinks what it fails on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opcli.checks import conformance, selection, traits
from opcli.checks.export import answers, write_case
from opcli.checks.judge import Outcome, judge, question
from opcli.checks.junit import write_junit
from opcli.checks.port import Port
from opcli.checks.problem import Problem, from_file
from opcli.checks.selection import Run, Selection
from opcli.checks.shrink import shrunk
from opcli.engine.request import Request
from opcli.errors import InputError, Option
from opcli.host import threads
from opcli.interrupt import on_interrupt
from opcli.storage import output

MOST_SHOWN = 20
MOST_STDERRS = 3


class Judging(NamedTuple):
    expect_fail: Sequence[str] = ()
    loosen: float = 1.0
    keep: Path | None = None
    jobs: int = 1


def directions(request: Request, forward: bool) -> list[bool]:
    """Those that are asked for, or else all."""
    asked = [grad for grad, is_asked in ((False, forward), (True, request.grad)) if is_asked]
    return asked or list(conformance.directions(request.operator))


def choose(request: Request, inputs: Sequence[str], chosen: Selection, judging: Judging) -> list[Run]:
    """The runs on a user's `inputs`, or else on the cases."""
    if not 0 < judging.loosen < math.inf:
        raise InputError(Option("loosen", judging.loosen), ": a factor on the tolerance is finite, and above 0")
    if inputs:
        if chosen.only or chosen.patterns or chosen.random or chosen.extensions:
            raise InputError(Option("on"), " takes the place of the cases, so leave out the options that choose them")
        problems = [(text, from_file(request, text, True in chosen.grads)) for text in inputs]
        runs = [run for text, problem in problems for run in selection.from_problem(text, problem, chosen)]
    elif request.flags or request.bindings or request.supplements or request.model or request.ignore:
        problem = "the cases bring their own tensors and attributes. Choose among them with "
        raise InputError(problem, Option("only"), ", or give your own input with ", Option("on"))
    else:
        runs = selection.from_cases(request.operator, chosen)
    for pattern in (each for each in judging.expect_fail if not any(run.matches(each) for run in runs)):
        everything = Selection(conformance.directions(request.operator), extensions=True, compat=chosen.compat)
        if not any(run.matches(pattern) for run in selection.from_cases(request.operator, everything)):
            raise InputError(Option("expect_fail", pattern), " matches no case")
    return runs


def _keep(port: Port, outcome: Outcome, problem: Problem, grad: bool, judging: Judging) -> str:
    def fails_alike(smaller: Problem) -> bool:
        return judge(port, question(outcome.case, smaller, grad), judging.loosen).status == outcome.status

    assert judging.keep
    if outcome.status != "timed out":
        problem = shrunk(problem, grad, fails_alike)
    path = judging.keep / f"{outcome.case}-{outcome.direction}.h5"
    if path.exists():
        output.check_target(path, (), force=False, case=True)
    write_case(path, outcome.case, problem, question(outcome.case, problem, grad).tensors | answers(problem, [grad]))
    return str(path)


@dataclass
class Report:
    operator: str
    outcomes: list[Outcome]

    @property
    def surprises(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.is_as_expected]

    def in_common(self) -> str:
        judged = [outcome for outcome in self.outcomes if not outcome.expected_to_fail]
        failures = [each.traits for each in judged if not each.passed]
        return traits.in_common(failures, [each.traits for each in judged if each.passed])

    def rows(self) -> list[tuple[str, str, str, str]]:
        """The case, direction, status and cause of each outcome that was not expected."""
        return [
            (each.case, each.direction, each.status, each.detail or "but it is expected to fail")
            for each in self.surprises
        ]

    def notes(self) -> Iterator[str]:
        failed = self.surprises
        if len(failed) > MOST_SHOWN:
            yield f"and {len(failed) - MOST_SHOWN:,} more"
        by_last_line = {each.stderr.rpartition("\n")[2]: each for each in reversed(failed) if each.stderr}
        for outcome in list(by_last_line.values())[-MOST_STDERRS:]:
            yield from ("", f"The end of its stderr on {outcome.case}, {outcome.direction}:")
            yield from (f"  {line}" for line in outcome.stderr.split("\n"))
        if failed:
            yield ""
        if common := self.in_common():
            yield f"It fails {common}."
        if kept := [Path(outcome.kept) for outcome in failed if outcome.kept]:
            yield f"The failing inputs, shrunk and with their expected results, are in {kept[0].parent}"

    def summary(self) -> str:
        passed = [outcome for outcome in self.outcomes if outcome.passed]
        words = f"{len(passed):,} of {len(self.outcomes):,} cases pass"
        if known := sum(outcome.expected_to_fail and not outcome.passed for outcome in self.outcomes):
            words += f", and {known:,} fail{'s' if known == 1 else ''} as expected"
        if self.surprises or not passed:
            return words
        worst = max((verdict.max_excess or 0 for outcome in passed for verdict in outcome.tensors), default=0)
        return f"{words}; the worst error is {worst:.2g} of its tolerance"

    def __str__(self) -> str:
        rows = ("{}, {}: {}: {}".format(*row) for row in self.rows()[:MOST_SHOWN])
        return "\n".join((f"{self.operator}: {self.summary()}", *rows, *self.notes())).strip()

    def write_junit(self, path: Path) -> None:
        failures = {(case, direction): f"{status}: {cause}" for case, direction, status, cause in self.rows()}
        tests = []
        for each in self.outcomes:
            failure = failures.get((each.case, each.direction))
            tests.append((f"{each.case}, {each.direction}", f"{failure} {each.stderr}".strip() if failure else ""))
        write_junit(path, "opcli verify", {self.operator: tests})


def verify(
    port: Port, operator: str, runs: Sequence[Run], judging: Judging, progress: Callable[[float], None] = lambda _: None
) -> Report:
    outcomes: dict[int, Outcome] = {}

    def run_one(number: int) -> None:
        run = runs[number]
        problem = run.problem()
        outcome = judge(port, question(run.name, problem, run.grad), judging.loosen)
        outcome.expected_to_fail = any(map(run.matches, judging.expect_fail))
        outcome.traits = traits.of(run.case, problem, run.grad)
        if judging.keep and not (outcome.passed or outcome.expected_to_fail):
            outcome.kept = _keep(port, outcome, problem, run.grad, judging)
        outcomes[number] = outcome
        progress(len(outcomes))

    port.open()
    try:
        with on_interrupt(port.close):
            threads.each(range(len(runs)), run_one, judging.jobs)
    finally:
        port.close()
    return Report(operator, [outcomes[number] for number in range(len(runs))])
