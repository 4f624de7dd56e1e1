"""The forms of a plain case that go beyond it: padded, packed, or with the classes on another axis.

They follow from the operator's declaration, so every operator gets them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opcli.checks.problem import Problem
from opcli.host import Array, Shape
from opcli.ops.case import Attrs, Case, Refusal, Tensors, changed, offsets
from opcli.ops.declare import Operator
from opcli.ops.losses import LOSS_MASK
from opcli.ops.tensors import MASK, Kind, Role
from opcli.storage.spelling import PACKED_OFFSETS, level_name

MASKS = np.array([[1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 1]]), np.array([[0, 0, 0, 0, 0, 0], [1, 1, 0, 1, 1, 1]])
"""Padding on the right and on the left, holes, and a sequence with no row."""
ANSWERS = np.array([[0, 0, 1, 0], [0, 0, 1, 1], [1, 1, 1, 0]])
ROWS = 12


def masked(operator: Operator, case: Case, mask: Array, attrs: Attrs) -> Case:
    """The rows take the mask's leading axes. Those that it leaves out hold NaN, or an index that is out of range."""
    tensors: Tensors = {
        name: value for name, value in case.tensors.items() if name != level_name(operator.inputs[0].name, 0)
    }
    for tensor in operator.inputs:
        if tensor.role is Role.ROW and tensor.name in tensors:
            values = tensors[tensor.name].reshape(mask.shape + tensors[tensor.name].shape[1:]).copy()
            values[mask == 0] = np.nan if values.dtype.kind == "f" else 10**6
            is_column = tensor.kind is not Kind.FLOAT and values.shape[2:] == (1,)
            tensors[tensor.name] = values[:, :, 0] if is_column else values
    return replace(case, tensors=tensors | {MASK.name: mask}, attrs=case.attrs | attrs)


def _packed(case: Case) -> Case:
    return replace(case, tensors=case.tensors | {PACKED_OFFSETS[0]: offsets([2, 2, 4, 1, 3])})


def _on_axis(operator: Operator, case: Case, lead: Shape, axis: int) -> Case:
    tensors = {name: value.reshape(*lead, -1) for name, value in case.tensors.items()}
    problem = Problem(operator, tensors, case.attrs).moved(-1, axis)
    return replace(case, tensors=problem.tensors, attrs=problem.attrs)


def _forms(operator: Operator, case: Case) -> Iterator[tuple[str, Case]]:
    if operator.pools:
        yield from ((f"padded-{number}", masked(operator, case, mask, {})) for number, mask in enumerate(MASKS, 1))
        yield "packed", _packed(masked(operator, case, MASKS[0], {}))
        return
    yield "padded", masked(operator, case, MASKS[0], {"shift": False})
    yield "padded-shifted", masked(operator, case, MASKS[1], {"shift": True})
    yield "packed-shifted", _packed(masked(operator, case, MASKS[0], {"shift": True}))
    prompted = masked(operator, case, MASKS[0], {"shift": True})
    yield "loss-mask", replace(prompted, tensors=prompted.tensors | {LOSS_MASK.name: ANSWERS})
    lod = {level_name(operator.inputs[0].name, 0): offsets([5, 0, 1, 6])}
    yield "lod-shifted", replace(case, tensors=case.tensors | lod, attrs=case.attrs | {"shift": True})
    if operator.label in case.tensors and not case.attrs.get("soft_label"):
        ignored = changed(changed(case.tensors, operator.label, [0, 7], -1), operator.inputs[0].name, [0, 7], np.nan)
        yield "ignore-index", replace(case, tensors=ignored, attrs=case.attrs | {"ignore_index": -1})
    if operator.class_axis:
        yield "axis-0", _on_axis(operator, case, (ROWS,), 0)
        yield "axis-1", _on_axis(operator, case, (2, 3, 2), 1)


def padded_forms(operator: Operator, case: Case) -> Iterator[Case]:
    """A case gets them by having exactly ROWS rows."""
    if MASK in operator.inputs and len(case.tensors[operator.inputs[0].name]) == ROWS:
        for name, form in _forms(operator, case):
            yield replace(form, name=f"{case.name}-{name}", extension=True)


def padded_refusals(operator: Operator, case: Case) -> Iterator[Refusal]:
    for form in list(padded_forms(operator, case))[:1]:
        for grad in (False, True):
            yield Refusal("a mask holds only 0 and 1", changed(form.tensors, MASK.name, (1, 2), 2), form.attrs, grad)
        yield Refusal("Mask has the shape [4, 3]", form.tensors | {MASK.name: form.tensors[MASK.name].T}, form.attrs)
        if operator.loss:
            yield Refusal(
                "shifted already", form.tensors | ({} if operator.label else {LOSS_MASK.name: ANSWERS}), case.attrs
            )
            yield Refusal("LossMask[0, 2, 0] is 2", form.tensors | {LOSS_MASK.name: 2 * ANSWERS}, form.attrs)
