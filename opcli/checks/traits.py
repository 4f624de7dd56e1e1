"""The one condition, if there is one, that sets a port's failures apart from its passes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opcli.checks.problem import Problem
from opcli.host import is_float
from opcli.ops.tensors import Role

Traits = Mapping[str, Any]
"""Each key is a phrase. A count or a name fills its {}, and a phrase without one is true or false."""
CASE = "case"
DIRECTION = "the direction is {}"
ROWS = "there are {} rows"
LEAST_CASES = 3  # fewer have too much in common by chance


def of(case: str, problem: Problem, grad: bool) -> dict[str, Any]:
    bound = problem.bound(grad)
    operator = problem.operator
    job = bound.job
    data = problem.tensors[operator.inputs[0].name]
    floats = [value for value in problem.inputs(False).values() if is_float(value.dtype)]
    found: dict[str, Any] = {CASE: case, DIRECTION: "grad" if grad else "forward"}
    found["the type is {}"] = (floats or [data])[0].dtype.name
    found |= {f"{name} is {{}}": str(value) for name, value in problem.settled().attrs.items()}
    if operator.pools:
        lengths = np.diff(next(bound.cuts.windows(job.sequences + 1))[1])
        found["a sequence has {} rows"] = int(lengths.max(initial=0))
        found["a sequence is empty"] = bool((lengths == 0).any())
        found["there are {} sequences"] = job.sequences
    found |= {ROWS: job.rows, "the batch is padded": job.plan.axes > 1}
    by_symbol = {}
    for name, slot in list(job.plan.inputs.items())[::-1]:
        first, *others = slot.tensor.shape.split()
        by_symbol[" ".join(others)] = f"{name} has {{}} columns", slot.width
        if slot.tensor.role not in (Role.ROW, Role.SEQUENCE):
            by_symbol[first] = f"{name} has {{}} rows", slot.shape[0]
    found |= dict(by_symbol.values())
    for name in (tensor.name for tensor in operator.inputs if tensor.optional):
        found |= {f"{name} is given": name in job.plan, f"{name} is not given": name not in job.plan}
    with np.errstate(all="ignore"):
        found["an input holds NaN"] = any(np.isnan(value).any() for value in floats)
        found["an input holds an infinity"] = any(np.isinf(value).any() for value in floats)
    return found | {"the LoD has several levels": job.plan.levels > 1}


def _separating(phrase: str, failed: Sequence[Any], passed: Sequence[Any]) -> Iterator[str]:
    """The conditions on one trait that every failure meets, and no pass."""
    if not all(type(value) is int for value in failed):
        if failed[0] and set(failed) == {failed[0]} and failed[0] not in passed:
            yield phrase.format(failed[0])
        return
    counts = [value or 0 for value in passed]
    shared = int(np.bitwise_or.reduce(failed))
    alignment = shared & -shared
    if len(set(failed)) == 1 and failed[0] not in counts and min(counts) < failed[0] < max(counts):
        yield phrase.format(f"exactly {failed[0]:,}")
    elif max(counts) < min(failed):
        yield phrase.format(f"over {max(counts):,}")
    elif min(counts) > max(failed):
        yield phrase.format(f"under {min(counts):,}")
    elif alignment > 1 and all(count % alignment for count in counts if count):
        yield phrase.format(f"a multiple of {alignment:,}")


def _conditions(failed: Sequence[Traits], passed: Sequence[Traits]) -> list[str]:
    found: list[str] = []
    for phrase in (each for each in failed[0] if each != CASE and passed):
        found += _separating(phrase, [each.get(phrase) for each in failed], [each.get(phrase) for each in passed])
    return found


def in_common(failed: Sequence[Traits], passed: Sequence[Traits]) -> str:
    """As "only where a sequence has over 256 rows". It is empty unless exactly one condition separates the two."""
    if len({each[CASE] for each in failed}) < LEAST_CASES:
        return ""
    passed = [each for each in passed if each.get(ROWS) != 0]  # nothing can be wrong in those
    directions = {each[DIRECTION] for each in failed}
    alike = [each for each in passed if each[DIRECTION] in directions]
    found = _conditions(failed, alike or passed)
    return f"only where {found[0]}" if len(found) == 1 else ""
