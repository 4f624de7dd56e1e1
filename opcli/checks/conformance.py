"""The conformance suite: each operator's cases in their float types."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from opcli.checks import space
from opcli.checks.extensions import padded_forms, padded_refusals
from opcli.checks.problem import Problem
from opcli.checks.space import seeded
from opcli.host import FLOAT_TYPES, HALF_TYPES, PLAIN_TYPES
from opcli.ops.case import BEYOND_16_BITS, Case, Refusal
from opcli.ops.declare import Operator
from opcli.ops.tensors import Kind

DIRECTIONS = {False: "forward", True: "grad"}
HALF_CASES = 3  # of an operator's first cases come in the 16-bit types too
SMALL = 1500  # entries; finite differences keep to cases of this size


def _entries(case: Case) -> int:
    return sum(value.size for value in case.tensors.values())


def _types(number: int, case: Case) -> tuple[str, ...]:
    if _entries(case) >= BEYOND_16_BITS:
        return PLAIN_TYPES[:1]
    return FLOAT_TYPES if number < HALF_CASES else PLAIN_TYPES


@cache
def cases_of(operator: Operator, compat: bool = False) -> list[Case]:
    """Those that the operator's folder lists, and their padded forms."""
    own = [case for case in operator.module("cases").cases(seeded(operator.name)) if compat or not case.compat_only]
    forms = [form for case in own for form in padded_forms(operator, case)]
    return [replace(case, types=_types(number, case)) for number, case in enumerate(own)] + forms


@lru_cache(1)
def derived_cases(operator: Operator, compat: bool = False) -> list[Case]:
    return list(space.derived_cases(operator, cases_of(operator), compat))


def random_cases(operator: Operator, seed: int = 0) -> Iterator[Case]:
    return space.random_cases(operator, cases_of(operator), seed)


def is_small(case: Case) -> bool:
    return _entries(case) <= SMALL


def refusals_of(operator: Operator) -> list[Refusal]:
    own = operator.module("cases").refusals(seeded(operator.name))
    return [*own, *padded_refusals(operator, cases_of(operator)[0])]


def directions(operator: Operator) -> tuple[bool, ...]:
    return (False, True) if operator.differentiated else (False,)


class Conformance(NamedTuple):
    operator: Operator
    case: Case
    dtype: str
    """The float type. It is empty for an operator on integers."""
    compat: bool = False

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.case.name, self.dtype)))

    @property
    def is_extension(self) -> bool:
        return self.case.extension or self.dtype in HALF_TYPES

    def _typed(self) -> Problem:
        return Problem(self.operator, self.case.tensors, self.case.attrs, self.compat).as_type(self.dtype or "float64")

    def problem(self) -> Problem:
        """The case in its type, with a seeded gradient for the output if the operator takes one."""
        return self._typed().with_gradient(seeded(self.case.name))

    def directions(self) -> list[bool]:
        """Under compat, a plain case has only those in which Paddle's own kernel can run it."""
        paddle_runs = getattr(self.operator.module("cases"), "paddle_runs", None)
        if not (self.compat and paddle_runs) or self.is_extension:
            return list(directions(self.operator))
        problem = self._typed().settled()
        return [grad for grad in directions(self.operator) if paddle_runs(problem.tensors, problem.attrs, grad)]


def in_types(operator: Operator, case: Case, dtypes: Sequence[str], compat: bool) -> list[Conformance]:
    """In `dtypes`, or else in the case's own."""
    has_floats = any(tensor.kind is Kind.FLOAT for tensor in operator.outputs)
    return [Conformance(operator, case, dtype, compat) for dtype in ((dtypes or case.types) if has_floats else [""])]


def suite(operator: Operator, compat: bool = False, dtypes: Sequence[str] = ()) -> Iterator[Conformance]:
    for case in (*cases_of(operator, compat), *derived_cases(operator, compat)):
        yield from in_types(operator, case, dtypes, compat)
