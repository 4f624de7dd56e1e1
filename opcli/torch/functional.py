"""`opcli.torch.run`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from opcli.ops.declare import SPARSE
from opcli.torch.route import route


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def run(
    operator: str,
    tensors: Mapping[str, Any],
    *,
    reduction: str = "none",
    outputs: Iterable[str] | None = None,
    threads: int | None = None,
    memory: str | int | None = None,
    compat: str | None = None,
    uint16: str | None = None,
    ignore: Iterable[str] = (),
    **attributes: Any,
) -> dict[str, torch.Tensor]:
    """Evaluate an operator where its tensors lie, and return its outputs by name.

    The main output, and a loss's `SequenceLoss`, can be differentiated once. Each gradient has its input's type, and
    with `is_sparse` the table's is a sparse tensor. A contiguous tensor is not copied. With a `reduction` of "mean" or
    "sum", a loss is that number, over the rows that count.
    """
    named = None if outputs is None else _names(outputs)
    has_options = ignore or not (threads is None and memory is None and compat is None and uint16 is None)
    options = (threads, memory, compat, uint16, _names(ignore)) if has_options else None
    if not torch.compiler.is_dynamo_compiling():
        return route(operator, tensors, reduction, named, options, attributes)
    from opcli.torch import dynamo

    is_tracked = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors.values())
    entry = dynamo.outside_the_graph if is_tracked and attributes.get(SPARSE.name) else dynamo.in_the_graph
    return entry(operator, dict(tensors), (reduction, named, options, attributes))
