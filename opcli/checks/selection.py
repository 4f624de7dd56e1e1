"""Which cases a port is judged on."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from opcli.checks import conformance
from opcli.checks.conformance import DIRECTIONS, Conformance
from opcli.checks.problem import Problem
from opcli.checks.space import seeded
from opcli.errors import InputError, Option
from opcli.host import PLAIN_TYPES
from opcli.ops.case import Case
from opcli.ops.declare import Operator
from opcli.storage.spelling import normal

MOST_DRAWS = 100  # for each random case that is wanted


class Selection(NamedTuple):
    grads: Sequence[bool]
    dtypes: Sequence[str] = ()
    only: Sequence[str] = ()
    """ATTRIBUTE=VALUE"""
    patterns: Sequence[str] = ()
    extensions: bool = False
    random: int = 0
    seed: int = 0
    compat: bool = False


class Run(NamedTuple):
    case: str
    dtype: str
    grad: bool
    problem: Callable[[], Problem]

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.case, self.dtype)))

    def matches(self, pattern: str) -> bool:
        """Its type and its direction may follow its name, or not."""
        names = self.case, self.name, *(f"{name}-{DIRECTIONS[self.grad]}" for name in (self.case, self.name))
        return any(fnmatchcase(name, pattern) for name in names)


def _filter(operator: Operator, only: Sequence[str]) -> Callable[[Case], bool]:
    """Several values of one attribute are alternatives."""
    attributes = {normal(each.name): each for each in operator.attributes}
    wanted = dict[str, list[Any]]()
    for text in only:
        name, sign, value = text.partition("=")
        if not sign or not (attribute := attributes.get(normal(name.replace("-", "")))):
            known = ", ".join(each.name for each in operator.attributes) or "none"
            raise InputError(Option("only", text), f": write it as ATTRIBUTE=VALUE. {operator.name} has: {known}")
        wanted.setdefault(attribute.name, []).append(attribute.parse(value, Option("only", attribute.name)))

    def is_wanted(case: Case) -> bool:
        attrs = Problem(operator, case.tensors, case.attrs, case.compat_only).settled().attrs if wanted else {}
        return all(attrs.get(name) in values for name, values in wanted.items())

    return is_wanted


def _runs(each: Conformance, grads: Sequence[bool]) -> list[Run]:
    return [Run(each.case.name, each.dtype, grad, each.problem) for grad in each.directions() if grad in grads]


def _at_random(operator: Operator, chosen: Selection, is_wanted: Callable[[Case], bool]) -> Iterator[list[Run]]:
    drawn = islice(conformance.random_cases(operator, chosen.seed), MOST_DRAWS * chosen.random)
    for number, case in enumerate(drawn):
        types = conformance.in_types(operator, case, chosen.dtypes or PLAIN_TYPES, chosen.compat)
        if (chosen.extensions or not case.extension) and is_wanted(case):
            yield _runs(types[number % len(types)], chosen.grads)


def from_cases(operator: Operator, chosen: Selection) -> list[Run]:
    is_wanted = _filter(operator, chosen.only)
    runs: list[Run] = []
    for each in conformance.suite(operator, chosen.compat, chosen.dtypes):
        is_plain = not (each.case.extension if chosen.dtypes else each.is_extension)
        if (chosen.extensions or is_plain) and is_wanted(each.case):
            runs += _runs(each, chosen.grads)
    runs += (
        run for some in islice(filter(None, _at_random(operator, chosen, is_wanted)), chosen.random) for run in some
    )
    hint = () if chosen.extensions else (". Try ", Option("extensions", True))
    if not runs:
        raise InputError(f"no case of {operator.name} has {' and '.join(chosen.only) or 'that type'}", *hint)
    for pattern in chosen.patterns:
        if not any(run.matches(pattern) for run in runs):
            raise InputError(Option("case", pattern), f" matches no case. The first is {runs[0].name}", *hint)
    return [run for run in runs if not chosen.patterns or any(map(run.matches, chosen.patterns))]


def from_problem(name: str, problem: Problem, chosen: Selection) -> list[Run]:
    """A user's own job, as it is or in each of the chosen types."""
    case = Path(name).name
    typed = {dtype: problem.as_type(dtype) for dtype in chosen.dtypes} or {"": problem}
    return [
        Run(case, dtype, grad, partial(each.with_gradient, seeded(case)))
        for dtype, each in typed.items()
        for grad in chosen.grads
    ]
