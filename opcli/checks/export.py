"""The files of conformance cases."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opcli.checks.compare import EXPECTED, TOLERANCE
from opcli.checks.conformance import DIRECTIONS, Conformance, suite
from opcli.checks.problem import Problem
from opcli.checks.reference import reference
from opcli.checks.rounding import tolerances
from opcli.errors import InputError
from opcli.ops.case import Tensors
from opcli.ops.declare import Operator
from opcli.storage import output
from opcli.storage.sink import Contents, Layout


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
    # h5py would write a truth value as an enum, which is awkward in C.
    settings = {key: int(value) if isinstance(value, bool) else value for key, value in problem.settled().attrs.items()}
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


class Wanted(NamedTuple):
    compat: bool
    extensions: bool
    large: bool

    def cases(self, operator: Operator) -> Iterator[Conformance]:
        for each in suite(operator, self.compat):
            is_wanted = (self.extensions or not each.is_extension) and (self.large or not each.case.is_large)
            if is_wanted and each.directions():
                yield each


def export(operators: Sequence[Operator], folder: Path, wanted: Wanted, force: bool) -> dict[str, list[Path]]:
    """Write FOLDER/OPERATOR/CASE.h5, and return each operator's files."""
    planned = {folder / op.name / f"{each.name}.h5": each for op in operators for each in wanted.cases(op)}
    for path in filter(Path.exists, planned):
        output.check_target(path, (), force, case=True)
    source = (
        "The inputs are seeded random numbers and chosen edge values. The expected values come from opcli's NumPy "
        "reference, run in float64 on these very inputs and then rounded to their type"
        + (", with Paddle's faults reproduced (--compat paddle)." if wanted.compat else ".")
    )
    for path, each in planned.items():
        problem = each.problem()
        more = {"source": source, "opcli_extension": int(each.is_extension)}
        write_case(path, each.name, problem, problem.tensors | answers(problem, each.directions()), more)
    return {op.name: [path for path, each in planned.items() if each.operator is op] for op in operators}
