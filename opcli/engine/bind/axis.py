"""The axis on which the classes lie."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opcli.errors import InputError
from opcli.ops.declare import Operator
from opcli.ops.tensors import Role, Tensor
from opcli.storage.moved import Moved
from opcli.storage.source import Source


def class_axis(operator: Operator, sources: Mapping[str, Source], attrs: Mapping[str, Any]) -> int | None:
    """Counted from the front. It is None if that is the last axis."""
    if not operator.class_axis:
        return None
    axis = attrs[operator.class_axis]
    data = sources[operator.inputs[0].name]
    rank = max(len(data.shape), 1)
    if not -rank <= axis < rank:
        raise InputError(f"{operator.class_axis} is {axis}, but {data.label} has the shape {list(data.shape)}")
    return None if axis % rank == rank - 1 else axis % rank


def with_classes_last(sources: Mapping[str, Source], tensors: Mapping[str, Tensor], axis: int) -> dict[str, Source]:
    """A tensor with fewer axes than the data, such as PyTorch's labels, has none for the classes."""
    rank = len(next(iter(sources.values())).shape)
    return {
        name: Moved(source, axis) if tensors[name].role is Role.ROW and len(source.shape) == rank else source
        for name, source in sources.items()
    }


@contextmanager
def counting_from(axis: int | None) -> Iterator[None]:
    """A refusal gives the shapes as the job sees them, and says so if they are not stored that way."""
    try:
        yield
    except InputError as error:
        if axis is not None:
            error.prefix(f"with axis {axis} moved to the end, ")
        raise
