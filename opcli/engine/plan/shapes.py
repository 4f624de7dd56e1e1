"""Holds the inputs' shapes against their declarations, and finds the sizes that they give."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from opcli.engine.plan.program import ROW, SEQUENCE, Guard
from opcli.errors import InputError, Option, Words
from opcli.host import Shape
from opcli.ops.declare import Operator
from opcli.ops.specs import Size, Spec, agreed
from opcli.ops.tensors import MASK, Role, Tensor

ROWS, SEQUENCES = "N", "B"


class Shapes(NamedTuple):
    sizes: dict[str, Size]
    lead: Shape | None
    """None if no input goes by rows."""
    rest: Shape
    """The axes that "..." stands for."""
    guards: dict[str, Guard]

    def tail(self, tensor: Tensor) -> Shape:
        """A declared shape, without the axis that counts the rows or the sequences."""
        axes = tensor.shape.split()[1:] if tensor.role in (ROW, SEQUENCE) else tensor.shape.split()
        sizes = tuple(int(axis) if axis.isdigit() else self.sizes[axis].value for axis in axes if axis != "...")
        return sizes + self.rest if "..." in axes else sizes


def leading_axes(operator: Operator, specs: Mapping[str, Any], attrs: Mapping[str, Any], has_lod: bool) -> int:
    """How many of the data's axes count its rows. Only the `shape` of each spec is used."""
    data = operator.inputs[0]
    shape: Shape = specs[data.name].shape if data.name in specs else ()
    if operator.pools:
        marks_padding = attrs.get(data.bounds.exempt) is not None
        are_bags = data.shape.endswith(" 1") and not has_lod and math.prod(shape[1:]) != 1
        padding = specs[MASK.name].shape if MASK.name in specs else shape if marks_padding or are_bags else ()
        return 2 if len(padding) >= 2 and (padding[1] != 1 or not has_lod) else 1
    if data.role is not ROW or operator.instead or data.shape.endswith("..."):
        return 1
    columns = 0 if data.shape.endswith(" 1") and shape[-1:] != (1,) else len(data.shape.split()) - 1
    axes = max(len(shape) - columns, 1)
    label = specs[operator.label].shape if operator.label in specs else shape
    return 1 if math.prod(shape[2:]) == 1 and label[:axes] != shape[:axes] else axes  # as [N, K, 1]


def _misfit(operator: Operator, tensor: Tensor, specs: Mapping[str, Spec], lead: Shape) -> InputError:
    shape = specs[tensor.name].shape
    data = operator.inputs[0].name
    full = specs[data].shape if data in specs else ()
    axes = tensor.shape.split()
    wanted = [*map(str, lead), *axes[1:]] if len(lead) > 1 and tensor.role is ROW else axes
    hint: tuple[Words, ...] = ()
    if tensor.target and len(full) > 2 and shape in ((full[0], *full[2:]), (full[0], 1, *full[2:])):
        move = f"They must lie on the last axis: save np.moveaxis({data}, 1, -1)"
        fix = ("Give ", Option(operator.class_axis, 1)) if operator.class_axis else (move,)
        hint = f". {data} has the shape {list(full)}, so its classes seem to lie on axis 1, as in PyTorch. ", *fix
    elif len(shape) > len(axes) and tensor.role is ROW and operator.instead:
        hint = (f". Merge its leading axes into rows, or run {operator.instead}, which takes padded batches",)
    elif axes[-1] == "1" and shape[-1:] > (1,) and tensor.bounds.below and tensor.role is ROW:
        one_hot = ". If it is one-hot, save its argmax", *operator.or_soft_labels(", or give ")
        hint = one_hot if operator.label else (f". A padded batch needs a {MASK.name}",)
    return InputError(f"{tensor.name} has the shape {list(shape)}, but it must be [{', '.join(wanted)}]", *hint)


def fit(
    operator: Operator, tensors: Mapping[str, Tensor], specs: Mapping[str, Spec], axes: int, known: Mapping[str, Size]
) -> Shapes:
    sizes = dict(known)
    guards = {name: Guard(Role.WHOLE, (), spec.shape) for name, spec in specs.items()}
    lead: Shape | None = None
    rest: Shape | None = None
    for name, spec in ((name, spec) for name, spec in specs.items() if tensors[name].shape != "*"):
        tensor = tensors[name]
        shape = spec.shape
        first, *named = tensor.shape.removesuffix(" ...").split()
        is_open = tensor.shape.endswith("...")
        count = axes if tensor.role is ROW else 1
        is_a_row = len(shape) == 2 and shape[0] == 1 and shape[1] != 1  # as a column may have been saved
        start = 1 if is_a_row and count == 1 and not is_open and named in ([], ["1"]) else 0
        front = shape[start : start + count]
        tail = shape[start + count :]
        is_counted = bool(front) and tensor.role in (ROW, SEQUENCE)
        guards[name] = (
            Guard(tensor.role, shape[:start], tail) if is_counted else Guard(Role.WHOLE, shape[:start], shape[start:])
        )
        if not is_open:
            front = front or (1,)
            tail = tail[: len(named)] if math.prod(tail[len(named) :]) == 1 else tail
            tail += (1,) * (len(named) - len(tail))
        if tensor.role is ROW and lead is None:
            lead = front
        columns = list(zip(named, tail, strict=False))
        has_columns = all(size == 1 for symbol, size in columns if symbol == "1") and (
            is_open or len(tail) == len(named)
        )
        if not has_columns or (count > 1 and (front != lead or len(front) < count)):
            raise _misfit(operator, tensor, specs, lead or ())
        found = {symbol: Size(size, f"the columns of {name}") for symbol, size in columns if symbol != "1"}
        sizes = agreed(sizes, {first: Size(math.prod(front), f"the rows of {name}"), **found})
        if is_open:
            rest = tail if rest is None else rest
            if tail != rest and not math.prod(tail) == math.prod(rest) == 1:
                raise InputError(f"{name} has the shape {list(shape)}, but it must be {[*front, *rest]}")
    return Shapes(sizes, lead, rest or (), guards)
