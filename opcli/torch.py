"""`opcli.run` on PyTorch tensors, on their device and under autograd. One bridge serves every operator.

loss = opcli.torch.run("hsigmoid", {"X": x, "W": w, "Label": labels}, num_classes=n, is_sparse=True)["Out"]
loss.mean().backward()
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opcli import ops
from opcli.engine.bind.names import meaning_of
from opcli.engine.call import caller
from opcli.errors import InputError
from opcli.host import arithmetic_dtype
from opcli.ops.declare import Operator
from opcli.ops.losses import SEQUENCE_LOSS
from opcli.ops.tensors import GRAD, Kind
from opcli.storage.spelling import levels_in, sparse_names

try:
    import torch
except ImportError as error:
    raise ImportError("opcli.torch needs PyTorch: install opcli with the extra [torch]") from error

__all__ = ["run"]


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor over the same memory."""
    if not isinstance(array, np.ndarray):
        return torch.as_tensor(array, device=f"cuda:{array.card.driver.ordinal}")
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_array(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or not (value.is_cpu or value.is_cuda):
        raise InputError(f"{name} must be a dense tensor on the CPU or on a CUDA device")
    if value.is_cuda:
        return value.contiguous()
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(arithmetic_dtype("bfloat16"))
    return value.numpy(force=True)


class _Call(NamedTuple):
    operator: Operator
    options: dict[str, Any]
    """The arguments of `opcli.run` that both passes share."""
    attributes: dict[str, Any]
    outputs: tuple[str, ...] | None

    def run(self, tensors: Mapping[str, Any], gradients: tuple[str, ...] = ()) -> dict[str, torch.Tensor]:
        """The forward results, or else these gradients."""
        arrays = {name: _as_array(name, value) for name, value in tensors.items()}
        grad = bool(gradients)
        call = caller(self.operator.name, grad=grad, outputs=gradients or self.outputs, warns=not grad, **self.options)
        return {name: as_tensor(value) for name, value in call(arrays, self.attributes).items()}


@cache
def _gradient_name(operator: Operator, spelling: str) -> str:
    """The name of the gradient of the input that is spelt so. It is empty if there is none."""
    standing = {stand_in: name for name, stand_in in operator.stand_ins.items()}
    meaning = meaning_of(standing.get(spelling, spelling), [tensor for tensor in operator.inputs if tensor.grad])
    return meaning.name + GRAD if meaning and not meaning.level else ""


def _to_rows(sums: torch.Tensor, loss_shape: torch.Size, offsets: torch.Tensor | None) -> torch.Tensor:
    """The gradient of each sequence's sum, for each of its rows."""
    if offsets is None:
        return sums[:, None].expand(loss_shape)
    return sums.repeat_interleave(offsets.to(sums.device).diff(), 0, output_size=loss_shape.numel()).view(loss_shape)


class _Underivable(torch.autograd.Function):
    """Makes a gradient depend on its inputs, so that a second derivative is an error and not 0."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor) -> None:
        raise RuntimeError("opcli's operators have no second derivative")


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, names: list[str], written: list[str], *values: Any) -> tuple[torch.Tensor, ...]:
        operator = call.operator
        tensors = dict(zip(names, values, strict=True))
        results = call.run(tensors)
        written += results
        # Samples and row numbers are kept. What the gradient only checks is not.
        tensors |= {
            t.name: results[t.name]
            for t in operator.stored
            if t.kind is not Kind.FLOAT and t.shape != "*" and t.name in results
        }
        saved = {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor)}
        ctx.save_for_backward(*saved.values())
        ctx.others = {name: np.array(value) for name, value in tensors.items() if name not in saved}
        ctx.call = call
        ctx.names = names
        ctx.written = written
        ctx.saved_names = list(saved)
        levels = levels_in(results, operator.differentiated)
        ctx.shape = results[operator.differentiated].shape
        ctx.offsets = results[levels[-1]] if levels else None
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(v for name, v in results.items() if name not in (operator.differentiated, SEQUENCE_LOSS.name))
        )
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        operator = ctx.call.operator
        incoming = dict(zip(ctx.written, slopes, strict=True))
        tensors = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        dy = incoming[operator.differentiated]
        if (sums := incoming.get(SEQUENCE_LOSS.name)) is not None:
            dy = _to_rows(sums, ctx.shape, ctx.offsets) + (0 if dy is None else dy)
        wanted = {
            name: _gradient_name(operator, name)
            for name, needed in zip(ctx.names, ctx.needs_input_grad[3:], strict=True)
            if needed
        }
        ignored = [_gradient_name(operator, name) for name in ctx.call.options["ignore"]]
        gradients = tuple(name for name in wanted.values() if name and name not in ignored)
        if dy is None or not gradients:
            return (None,) * (3 + len(ctx.names))
        results = ctx.call.run(tensors | ctx.others | {operator.incoming.name: dy.contiguous()}, gradients)
        found = {}
        for name, gradient_name in wanted.items():
            if gradient_name in results:
                found[name] = _shaped_like(tensors[name], results, gradient_name)
                if torch.is_grad_enabled():
                    found[name] = _Underivable.apply(found[name], dy, *(tensors[each] for each in wanted))
        return None, None, None, *map(found.get, ctx.names)


def _shaped_like(tensor: torch.Tensor, results: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    values = results[name].to(tensor.device, tensor.dtype)
    rows = results.get(sparse_names(name)[0])
    if rows is None:
        return values.view(tensor.shape)
    values = values.view(len(rows), *tensor.shape[1:])
    return torch.sparse_coo_tensor(
        rows.to(tensor.device)[None], values, tensor.shape, check_invariants=False, is_coalesced=True
    )


def run(
    operator: str,
    tensors: Mapping[str, Any],
    *,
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
    with `is_sparse` the table's is a sparse tensor. A contiguous tensor is not copied.
    """
    found, names_gradient = ops.find(operator)
    if names_gradient or attributes.keys() & {"grad", "grad_ones", "device"}:
        raise InputError("opcli.torch.run leaves gradients to autograd, and runs on the device of its tensors")
    tensors = {name: value for name, value in tensors.items() if value is not None}
    given = {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor)}
    device = "gpu" if any(value.is_cuda for value in given.values()) else "cpu"
    left_out = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    options = {"device": device, "threads": threads, "memory": memory, "compat": compat, "uint16": uint16}
    named = None if outputs is None else found.results_named([outputs] if isinstance(outputs, str) else outputs, False)
    call = _Call(found, options | {"ignore": left_out}, attributes, named)
    tracked = [name for name, value in given.items() if value.requires_grad] if torch.is_grad_enabled() else []
    if not (tracked and found.differentiated):
        return call.run(tensors)
    for name in tracked:
        if not _gradient_name(found, name) and name not in left_out and meaning_of(name, found.inputs):
            raise InputError(f"{name} requires a gradient, and {found.name} has none for it. Detach it")
    written: list[str] = []
    call = call._replace(outputs=named and (*named, found.differentiated))  # the backward pass needs its shape
    results = _Bridge.apply(call, list(tensors), written, *tensors.values())
    dropped = () if named is None or found.differentiated in named else (found.differentiated,)
    return {name: value for name, value in zip(written, results, strict=True) if name.partition("@")[0] not in dropped}
