"""The conformance suite: each operator's cases in each float type, and their files."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opcli.checks.compare import EXPECTED, TOLERANCE
from opcli.checks.extensions import padded_forms, padded_refusals
from opcli.checks.problem import Problem
from opcli.checks.reference import reference, result_type
from opcli.checks.rounding import tolerances
from opcli.engine.run.results import layouts_of
from opcli.errors import InputError
from opcli.ops.case import Case, Refusal, Tensors
from opcli.ops.declare import Operator
from opcli.ops.tensors import Kind
from opcli.storage import output
from opcli.storage.sink import Contents, Layout

DIRECTIONS = {False: "forward", True: "grad"}
PLAIN_TYPES = ("float32", "float64")
HALF_TYPES = ("float16", "bfloat16")
HALF_CASES = 3  # of an operator's first cases come in the 16-bit types too
SMALL = 1500  # entries; finite differences keep to cases of this size


def _rng(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


@cache
def cases_of(operator: Operator, compat: bool = False) -> list[Case]:
    own = [case for case in operator.module("cases").cases(_rng(operator.name)) if compat or not case.compat_only]
    return own + [form for case in own for form in padded_forms(operator, case)]


def is_small(case: Case) -> bool:
    return sum(value.size for value in case.tensors.values()) <= SMALL


def random_cases(operator: Operator, seed: int = 0) -> Iterator[Case]:
    for number in range(2**31):
        yield replace(
            operator.module("cases").random(_rng(f"{operator.name} {seed} {number}")), name=f"random-{number}"
        )


def refusals_of(operator: Operator) -> list[Refusal]:
    return [*operator.module("cases").refusals(_rng(operator.name)), *padded_refusals(operator, cases_of(operator)[0])]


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

    def problem(self) -> Problem:
        """The case in its type, with a seeded gradient for the output if the operator takes one."""
        problem = Problem(self.operator, self.case.tensors, self.case.attrs, self.compat).as_type(
            self.dtype or "float64"
        )
        if not self.operator.differentiated:
            return problem
        shape = layouts_of(problem.bound(False))[self.operator.differentiated].shape
        return problem.holding(
            {self.operator.incoming.name: _rng(self.case.name).normal(size=shape).astype(result_type(problem))}
        )


def in_types(operator: Operator, case: Case, dtypes: Sequence[str], compat: bool) -> list[Conformance]:
    has_floats = any(tensor.kind is Kind.FLOAT for tensor in operator.outputs)
    return [Conformance(operator, case, dtype, compat) for dtype in (dtypes if has_floats else [""])]


def suite(operator: Operator, compat: bool = False, dtypes: Sequence[str] = ()) -> Iterator[Conformance]:
    """The cases in `dtypes`; or else in float32 and float64, and the first cases in 16 bits too."""
    for number, case in enumerate(cases_of(operator, compat)):
        default = PLAIN_TYPES + HALF_TYPES if number < HALF_CASES else PLAIN_TYPES
        yield from in_types(operator, case, dtypes or default, compat)


def answers(problem: Problem, grads: Sequence[bool]) -> Tensors:
    """The expected results and their tolerances, under their paths in a case's file."""
    found: Tensors = {}
    for grad in grads:
        for group, tensors in ((EXPECTED, reference(problem, grad)), (TOLERANCE, tolerances(problem, grad))):
            found |= {f"{group}/{DIRECTIONS[grad]}/{name}": value for name, value in tensors.items()}
    return found


def write_case(
    path: Path, name: str, problem: Problem, tensors: Mapping[str, Any], more: Mapping[str, Any] = {}
) -> None:
    settings = {attribute.name: attribute.default for attribute in problem.operator.attributes} | problem.attrs
    # h5py would write a truth value as an enum, which is awkward in C.
    settings = {key: int(value) if isinstance(value, bool) else value for key, value in settings.items()}
    members = dict.fromkeys(each.partition("/")[0] for each in tensors)
    record = output.make_record(problem.operator.name, problem.compat, settings, members)
    attributes = {**record, "opcli_case": name, **more}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder {path.parent} cannot be made: {error.strerror}") from error
    layouts = {key: Layout(value.shape, value.dtype) for key, value in tensors.items()}
    with output.writing(path, Contents(layouts, attributes)) as sink:
        for key, value in tensors.items():
            sink.write(key, 0, np.ascontiguousarray(value))


def export(
    operators: Sequence[Operator], folder: Path, compat: bool, force: bool, extensions: bool
) -> dict[str, list[Path]]:
    """Write FOLDER/OPERATOR/CASE.h5, and return each operator's files."""
    chosen = (each for op in operators for each in suite(op, compat) if extensions or not each.is_extension)
    planned = {folder / each.operator.name / f"{each.name}.h5": each for each in chosen}
    for path in filter(Path.exists, planned):
        output.check_target(path, (), force, case=True)
    source = (
        "The inputs are seeded random numbers and chosen edge values. The expected values come from opcli's NumPy "
        "reference, run in float64 on these very inputs and then rounded to their type"
        + (", with Paddle's faults reproduced (--compat paddle)." if compat else ".")
    )
    for path, each in planned.items():
        problem = each.problem()
        more = {"source": source, "opcli_extension": int(each.is_extension)}
        write_case(path, each.name, problem, problem.tensors | answers(problem, directions(each.operator)), more)
    return {op.name: [path for path, each in planned.items() if each.operator is op] for op in operators}
