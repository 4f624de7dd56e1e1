"""A loss as one number: the sum or the mean over the rows that count."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opcli.devices.torch_internals import is_last_backward, is_transformed
from opcli.ops.losses import COUNTED
from opcli.ops.tensors import Role
from opcli.torch.autograd import gradient_name, is_tracked, run_call, shaped_like
from opcli.torch.call import Call, Wanted, is_for_the_gradient


class _Known(torch.autograd.Function):
    """A total over some rows, whose gradients are known already, so that the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, total: torch.Tensor, rows: torch.Tensor, is_eager: bool, *pairs: torch.Tensor) -> Any:
        """`pairs` has each input, and then the total's gradient for it."""
        ctx.is_eager = is_eager
        ctx.save_for_backward(rows, *pairs[1::2])
        return total / rows

    @staticmethod
    def backward(ctx: Any, slope: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, *gradients = ctx.saved_tensors
        scale = slope / rows.clamp(min=1)
        may_overwrite = ctx.is_eager and is_last_backward() and not torch.is_grad_enabled()
        found: list[torch.Tensor | None] = [None, None, None]
        for gradient in gradients:
            if not may_overwrite:
                found += gradient * scale, None
            elif scale.is_cpu and scale.item() == 1:
                found += gradient.detach(), None
            else:
                found += gradient.detach().mul_(scale), None
        return tuple(found)


def _early_gradients(call: Call, tensors: Mapping[str, Any]) -> dict[str, str]:
    """The gradients to compute with the loss, by key: all that are needed, if they would sweep a table again."""
    operator = call.operator
    if not any(each.role is Role.TILED for each in operator.inputs) or not is_tracked(tensors):
        return {}
    if is_transformed() or torch.compiler.is_exporting() or any(is_for_the_gradient(operator, key) for key in tensors):
        return {}
    tracked = [key for key, value in tensors.items() if getattr(value, "requires_grad", False)]
    names = {key: gradient_name(operator, tuple(tensors), call.options.ignore, key) for key in tracked}
    return {key: name for key, name in names.items() if name}


def run_reduced(call: Call, tensors: Mapping[str, Any], is_mean: bool) -> dict[str, torch.Tensor]:
    loss = call.operator.loss
    named: Sequence[str] = call.wanted.outputs or ()
    if named and loss not in named:
        return run_call(call, tensors)
    early = _early_gradients(call, tensors)
    also = (*early.values(), COUNTED.name) if is_mean else tuple(early.values())
    results = run_call(call.asking(Wanted(call.wanted.outputs, also, bool(early))) if also else call, tensors)
    total = results[loss].sum()
    if early:
        rows = results[COUNTED.name].sum() if is_mean else total.new_ones(())
        pairs = [
            each for key, name in early.items() for each in (tensors[key], shaped_like(tensors[key], results, name))
        ]
        total = _Known.apply(total.detach(), rows, not call.is_dispatched, *pairs)
    elif is_mean:
        total = total / results[COUNTED.name].sum()
    hidden = [name for name in also if name not in named]
    kept = {name: value for name, value in results.items() if name.partition("@LOD")[0] not in (loss, *hidden)}
    return {loss: total, **kept}
