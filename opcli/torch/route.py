"""Checks the arguments of `run`, and sends the call directly or through the registered operator."""

from collections.abc import Mapping
from typing import Any

import torch

from opcli import ops
from opcli.devices.torch_internals import is_watched
from opcli.errors import InputError
from opcli.host.memory import parse_size
from opcli.torch.autograd import run_call
from opcli.torch.call import Call, Options, Wanted
from opcli.torch.dispatch import for_dispatch
from opcli.torch.reduction import run_reduced

PLAIN = torch.Tensor, torch.nn.Parameter
DEFAULTS = Options()
USUAL = Wanted()


def route(
    operator: str,
    tensors: Mapping[str, Any],
    reduction: str,
    outputs: tuple[str, ...] | None,
    options: tuple[Any, ...] | None,
    attributes: dict[str, Any],
) -> dict[str, torch.Tensor]:
    """`options` has the fields of `Options` as the user gave them, or is None if all have their defaults."""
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
    shared = DEFAULTS if options is None else Options(*options)
    if shared.memory is not None:
        shared = shared._replace(memory=parse_size(shared.memory))
    wanted = USUAL if outputs is None else Wanted(found.results_named(outputs, False))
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
