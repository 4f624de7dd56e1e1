"""Holds the inputs' shapes against their declarations, and finds the sizes that they give."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from opcli.errors import InputError
from opcli.host import Shape
from opcli.ops.declare import MASK, Operator, Role, Tensor
from opcli.ops.plan import Size, Spec, agreed

ROWS, SEQUENCES = "N", "B"


class Shapes(NamedTuple):
    sizes: dict[str, Size]
    lead: Shape
    rest: Shape
    """The axes that "..." stands for."""
    merges: dict[str, int]
    """For each input, the stored axes that make its rows."""

    def tail(self, tensor: Tensor) -> Shape:
        """A declared shape, without the axis that counts the rows or the sequences."""
        axes = tensor.shape.split()[tensor.role in (Role.ROW, Role.SEQUENCE) :]
        sizes = tuple(int(axis) if axis.isdigit() else self.sizes[axis].value for axis in axes if axis != "...")
        return sizes + self.rest if "..." in axes else sizes


def leading_axes(operator: Operator, specs: Mapping[str, Spec], attrs: Mapping[str, Any], has_lod: bool) -> int:
    """How many of the data's axes count its rows."""
    first = operator.inputs[0]
    data = specs[first.name].shape if first.name in specs else ()
    if operator.loss:
        axes, label = max(len(data) - 1, 1), specs[operator.label].shape if operator.label in specs else data
        return 1 if math.prod(data[2:]) == 1 and label[:axes] != data[:axes] else axes  # as [N, K, 1]
    if not operator.pools:
        return 1
    marks_padding = first.spared and attrs[first.spared] is not None
    padding = specs[MASK.name].shape if MASK.name in specs else data if marks_padding else ()
    return 2 if len(padding) >= 2 and (padding[1] != 1 or not has_lod) else 1


def _misfit(operator: Operator, tensor: Tensor, shape: Shape, lead: Shape) -> InputError:
    axes = tensor.shape.split()
    wanted = [*map(str, lead), *axes[1:]] if len(lead) > 1 and tensor.role is Role.ROW else axes
    problem = f"{tensor.name} has the shape {list(shape)}, but it must be [{', '.join(wanted)}]"
    if len(shape) > len(axes) and tensor.role is Role.ROW and operator.instead:
        problem += f". Merge its leading axes into rows, or run {operator.instead}, which takes padded batches"
    elif axes[-1] == "1" and shape[-1:] > (1,) and tensor.below and tensor.role is Role.ROW:
        takes_soft = any(attribute.name == "soft_label" for attribute in operator.attributes)
        problem += (
            ". If it is one-hot, save its argmax" + ", or give --soft-label" * takes_soft
            if operator.label
            else f". A padded batch needs a {MASK.name}"
        )
    return InputError(problem)


def fit(
    operator: Operator, tensors: Mapping[str, Tensor], specs: Mapping[str, Spec], axes: int, known: Mapping[str, Size]
) -> Shapes:
    sizes, lead, rest, merges = dict(known), None, None, dict.fromkeys(specs, 1)
    for name, spec in specs.items():
        tensor, shape = tensors[name], spec.shape
        symbols = tensor.shape.split()
        if symbols == ["*"]:
            continue
        is_open, count = symbols[-1] == "...", axes if tensor.role is Role.ROW else 1
        named = symbols[1 : -1 if is_open else None]
        if count == 1 and not is_open and named in ([], ["1"]) and len(shape) == 2 and shape[0] == 1 and shape[1] != 1:
            shape, merges[name] = shape[1:], 2  # a column that was saved as a row
        elif tensor.role is Role.ROW:
            merges[name] = count
        front, tail = shape[:count] if is_open else shape[:count] or (1,), shape[count:]
        if not is_open:
            tail = tail[: len(named)] if math.prod(tail[len(named) :]) == 1 else tail
            tail += (1,) * (len(named) - len(tail))
        if tensor.role is Role.ROW:
            lead = front if lead is None else lead
        has_columns = all(size == 1 for symbol, size in zip(named, tail, strict=False) if symbol == "1")
        if (
            not has_columns
            or (not is_open and len(tail) != len(named))
            or (count > 1 and (front != lead or len(front) < count))
        ):
            raise _misfit(operator, tensor, spec.shape, lead or ())
        found = {
            symbol: Size(size, f"the columns of {name}")
            for symbol, size in zip(named, tail, strict=False)
            if symbol != "1"
        }
        sizes = agreed(sizes, {symbols[0]: Size(math.prod(front), f"the rows of {name}"), **found})
        if is_open:
            rest = tail if rest is None else rest
            if tail != rest and not math.prod(tail) == math.prod(rest) == 1:
                raise InputError(f"{name} has the shape {list(shape)}, but it must be {[*front, *rest]}")
    if lead is None:  # no input goes by rows, but the outputs do
        lead = (sizes[operator.outputs[0].shape.split()[0]].value,)
    return Shapes(sizes, lead, rest or (), merges)
