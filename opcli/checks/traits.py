"""What a port's failures have in common, and its passes lack."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opcli.checks.problem import Problem
from opcli.host import is_float
from opcli.ops.tensors import Role

Traits = Mapping[str, Any]
"""Each key is a phrase. A count or a name fills its {}, and a phrase without one is true or false."""
MOST_CONDITIONS = 3


def of(problem: Problem, grad: bool) -> dict[str, Any]:
    bound = problem.bound(grad)
    operator = problem.operator
    job = bound.job
    data = problem.tensors[operator.inputs[0].name]
    floats = [value for value in problem.inputs(False).values() if is_float(value.dtype)]
    found: dict[str, Any] = {
        "the direction is {}": "grad" if grad else "forward",
        "the type is {}": (floats or [data])[0].dtype.name,
    }
    found |= {f"{a.name} is {{}}": str(job.attrs[a.name]) for a in operator.attributes if a.type in (bool, str)}
    if operator.pools:
        lengths = np.diff(next(bound.cuts.windows(job.sequences + 1))[1])
        found |= {
            "a sequence has {} rows": int(lengths.max(initial=0)),
            "a sequence is empty": bool((lengths == 0).any()),
        }
        found["there are {} sequences"] = job.sequences
    found |= {"there are {} rows": job.rows, "the batch is padded": job.plan.axes > 1}
    for name, slot in {**job.plan.inputs, **job.plan.outputs}.items():
        if not slot.tensor.optional:
            found[f"{name} has {{}} columns"] = slot.width
        if slot.tensor.role in (Role.TABLE, Role.TILED):
            found[f"{name} has {{}} rows"] = slot.shape[0]
    for tensor in (tensor for tensor in operator.inputs if tensor.optional):
        found |= {
            f"{tensor.name} is given": tensor.name in job.plan,
            f"{tensor.name} is not given": tensor.name not in job.plan,
        }
    with np.errstate(all="ignore"):
        found["an input holds NaN or an infinity"] = not all(np.isfinite(value).all() for value in floats)
    return found | {"the LoD has several levels": job.plan.levels > 1}


def _conditions(failed: Sequence[Traits], passed: Sequence[Traits]) -> Iterator[tuple[str, list[Traits]]]:
    """Each condition that every failure meets, with the passes that meet it too."""
    for phrase, first in failed[0].items():
        values = [each.get(phrase) for each in failed]
        if type(first) is not int:
            if first and all(value == first for value in values):
                yield phrase.format(first), [each for each in passed if each.get(phrase) == first]
            continue
        counts = [value or 0 for value in values]
        if below := [count for each in passed if (count := each.get(phrase, 0)) < min(counts)]:
            yield phrase.format(f"over {max(below):,}"), [each for each in passed if each.get(phrase, 0) >= min(counts)]
        if above := [count for each in passed if (count := each.get(phrase, 0)) > max(counts)]:
            yield (
                phrase.format(f"under {min(above):,}"),
                [each for each in passed if each.get(phrase, 0) <= max(counts)],
            )


def in_common(failed: Sequence[Traits], passed: Sequence[Traits]) -> str:
    """As "only where a sequence has over 256 rows". It is empty if nothing sets the failures apart."""
    chosen = list[str]()
    left = list(passed)
    while failed and left and len(chosen) < MOST_CONDITIONS:
        phrase, rest = min(_conditions(failed, left), key=lambda pair: len(pair[1]), default=("", left))
        if len(rest) > 0.7 * len(left):  # it would be chance
            break
        chosen.append(phrase)
        left = rest
    others = f" ({len(left):,} such case{'s pass' if len(left) > 1 else ' passes'})" if left else ""
    return f"only where {' and '.join(chosen)}{others}" if chosen else ""
