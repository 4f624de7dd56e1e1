"""The float64 references, with padding and LoD around them. It shares no code with the engine's padding.

An operator's `reference.py` sees the plain form alone: the rows that count, on one leading axis, and one LoD level.
"""

import math

import numpy as np

from opcli.checks.problem import Problem, move_axes
from opcli.host import Array, Shape, is_float
from opcli.ops.case import Attrs, Tensors
from opcli.ops.declare import Operator
from opcli.ops.indices import FIRST_LABELS
from opcli.ops.losses import LOSS_MASK, SEQUENCE_LOSS, SEQUENCE_ROWS
from opcli.ops.tensors import MASK, Kind, Role
from opcli.storage.spelling import PACKED_OFFSETS, level_name, levels_in


def result_type(problem: Problem) -> str:
    floats = [value.dtype for value in problem.inputs(False).values() if is_float(value.dtype)]
    return "f4" if all(dtype.itemsize <= 4 for dtype in floats) else "f8"


def _aim(operator: Operator, t: Tensors, attrs: Attrs, offsets: Array, live: Array) -> Array:
    """Move a loss's targets in `t` to the rows that are scored against them. Returns the mask of those that count."""
    if attrs["shift"]:
        live = live & np.roll(live, -1)
        live[offsets[offsets > 0] - 1] = False
        t |= {
            tensor.name: np.roll(t[tensor.name], -1, 0)
            for tensor in operator.inputs
            if tensor.target and tensor.name in t
        }
    if LOSS_MASK.name in t:
        live = live & (np.roll(t[LOSS_MASK.name][:, 0], -1 if attrs["shift"] else 0) != 0)
    if operator.label in t and not attrs.get("soft_label"):
        live = live & (t[operator.label] != attrs["ignore_index"]).any(1)
    return live


def _lead(operator: Operator, t: Tensors, has_lod: bool) -> Shape:
    shape = t[operator.inputs[0].name].shape
    return shape[:-1] if operator.loss else shape[:2] if operator.pools and not has_lod else shape[:1]


def exact(problem: Problem, grad: bool, dtype: str) -> Tensors:
    """The results in float64, for a job whose own results would have `dtype`."""
    operator = problem.operator
    if problem.is_large:
        return problem.as_type("float64").run(grad)
    if (axis := problem.class_axis) is not None:
        rank = problem.tensors[operator.inputs[0].name].ndim
        return move_axes(operator, exact(problem.moved(axis, -1), grad, dtype), rank, -1, axis)
    data = operator.inputs[0].name
    t = dict(problem.as_type("float64").inputs(grad))
    attrs = {attribute.name: attribute.default for attribute in operator.attributes} | problem.attrs | {"dtype": dtype}
    levels = [t.pop(name) for name in levels_in(t, data)]
    lead = _lead(operator, t, bool(levels))
    if PACKED_OFFSETS[0] in t:
        levels = [t.pop(PACKED_OFFSETS[0])]
    count = math.prod(lead)
    has_flat_labels = operator.label in t and t[operator.label].ndim == len(lead)
    by_rows = [x for x in operator.reads(grad) if x.role is Role.ROW and x.name in t]
    offsets = levels[-1] if levels else np.arange(math.prod(lead[:-1]) + 1) * lead[-1]
    for tensor in by_rows:
        tail = t[tensor.name].shape[len(lead) :]
        t[tensor.name] = t[tensor.name].reshape(count, *(tail if "..." in tensor.shape else tail or (1,)))
    live = t[MASK.name][:, 0] != 0 if MASK.name in t else np.ones(count, bool)
    rows = np.flatnonzero(_aim(operator, t, attrs, offsets, live) if operator.loss else live)
    t |= {tensor.name: t[tensor.name][rows] for tensor in by_rows} | {
        level_name(data, 0): np.searchsorted(rows, offsets)
    }
    for attribute in operator.attributes:
        if attribute.derive and attrs[attribute.name] is None and operator.label in t:
            labels = t[operator.label][t[operator.label] != attrs.get("ignore_index")]
            attrs[attribute.name] = attribute.derive(labels[:FIRST_LABELS])
    module = operator.module("reference")
    with np.errstate(all="ignore"):
        results: Tensors = (module.gradient if grad else module.forward)(t, attrs, problem.compat)
        for tensor in (tensor for tensor in operator.writes(grad) if tensor.name in results):
            values = results[tensor.name]
            if tensor.role is Role.ROW:
                results[tensor.name] = np.zeros(lead + values.shape[1:], values.dtype)
                results[tensor.name].reshape(count, *values.shape[1:])[rows] = values
                if tensor.like_labels and problem.compat and has_flat_labels:
                    results[tensor.name] = results[tensor.name].reshape(lead)
            elif tensor.role is Role.SEQUENCE and tensor.kind is Kind.INTEGER:  # row numbers
                results[tensor.name] = np.append(rows, -1)[values].astype(values.dtype)
            results |= {level_name(tensor.name, at): level for at, level in enumerate(levels[tensor.lod or slice(0)])}
        if operator.loss and not grad and (levels or len(lead) == 2):
            owners = np.searchsorted(offsets, rows, "right") - 1
            batch = len(offsets) - 1
            sums = np.bincount(owners, results[operator.loss].reshape(-1)[rows], batch).astype("f8")
            results |= {
                SEQUENCE_LOSS.name: sums[:, None],
                SEQUENCE_ROWS.name: np.bincount(owners, None, batch)[:, None],
            }
    return results


def reference(problem: Problem, grad: bool) -> Tensors:
    """The results, worked out in float64 and rounded to the type that opcli gives them."""
    if problem.is_large:
        return problem.run(grad)
    dtype = result_type(problem)
    results = exact(problem, grad, dtype)
    with np.errstate(over="ignore"):
        floats = (name for name, value in results.items() if is_float(value.dtype) and name != SEQUENCE_LOSS.name)
        return results | {name: results[name].astype(dtype) for name in floats}
