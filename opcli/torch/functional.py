"""`opcli.torch.run`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from opcli import ops
from opcli.devices.torch_internals import is_watched
from opcli.errors import InputError
from opcli.host.memory import parse_size
from opcli.ops.declare import SPARSE
from opcli.torch.autograd import run_call
from opcli.torch.call import Call, Options, Wanted
from opcli.torch.dispatch import for_dispatch
from opcli.torch.reduction import run_reduced

PLAIN = torch.Tensor, torch.nn.Parameter
DEFAULTS = Options()
USUAL = Wanted()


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
    if torch.compiler.is_dynamo_compiling():
        from opcli.torch import dynamo

        named = None if outputs is None else _names(outputs)
        options = {"threads": threads, "memory": memory, "compat": compat, "uint16": uint16, "ignore": _names(ignore)}
        is_tracked = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors.values())
        is_sparse = is_tracked and attributes.get(SPARSE.name)
        entry = dynamo.outside_the_graph if is_sparse else dynamo.in_the_graph
        return entry(operator, dict(tensors), {"reduction": reduction, "outputs": named, **options, **attributes})

    found, names_gradient = ops.find(operator)
    if names_gradient or "grad" in attributes or "grad_ones" in attributes or "device" in attributes:
        raise InputError("opcli.torch.run leaves gradients to autograd, and runs on the device of its tensors")
    for name, value in attributes.items():
        if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            raise InputError(f"{name} requires a gradient, and {found.name} has none for it. Detach it")
    given = {}
    is_seen = is_watched()
    for key, value in tensors.items():
        if value is not None:
            given[key] = value
            is_seen = is_seen or (value.is_meta if type(value) in PLAIN else isinstance(value, torch.Tensor))
    shared = DEFAULTS
    if ignore or not (threads is None and memory is None and compat is None and uint16 is None):
        shared = Options(threads, None if memory is None else parse_size(memory), compat, uint16, _names(ignore))
    wanted = USUAL if outputs is None else Wanted(found.results_named(_names(outputs), False))
    call = Call(found, shared, attributes, wanted, False)
    if is_seen:
        call, given = for_dispatch(call, given)
    if reduction == "none":
        return run_call(call, given)
    if reduction not in ("mean", "sum"):
        raise InputError(f"reduction is {reduction!r}, but it must be 'none', 'mean' or 'sum'")
    if not found.loss:
        raise InputError(f"{found.name} is no loss, so it takes no reduction")
    return run_reduced(call, given, reduction == "mean")
