"""An operator's call as a node of autograd's graph. The same node serves a direct call and a dispatched one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from opcli.devices.torch_internals import (
    apply_directly,
    assert_in_graph,
    has_tangent,
    is_jit_tracing,
    is_transformed,
    is_watched,
)
from opcli.errors import InputError
from opcli.ops.declare import Operator
from opcli.ops.losses import SEQUENCE_LOSS
from opcli.ops.tensors import GRAD, Kind
from opcli.storage.spelling import levels_in, sparse_names
from opcli.torch.call import Call, Wanted, attribute_named, bound_names, evaluate, is_for_the_gradient
from opcli.torch.dispatch import dispatch, for_dispatch


@lru_cache(256)
def gradient_name(operator: Operator, keys: tuple[str, ...], ignore: tuple[str, ...], key: str) -> str:
    """The name of the gradient for the tensor under `key`. It is empty if that tensor is not used."""
    name = bound_names(operator, keys, ignore).get(key)
    if any(each.name == name and each.grad for each in operator.inputs):
        return f"{name}{GRAD}"
    if name or (attribute_named(operator, key) and key not in ignore):
        raise InputError(f"{key} requires a gradient, and {operator.name} has none for it. Detach it")
    return ""


class _Roles(NamedTuple):
    """What a node does with each of its inputs and results, by their positions."""

    constants: list[int]
    """The results that autograd does not track."""
    main: int | None
    """The differentiated result. It is None if the results are gradients, which have none themselves."""
    inputs: list[int]
    """Those that the gradient is given."""
    kept: list[int]
    """The results that it is given too. What it would only check is not kept."""
    has_sums: bool
    offsets: str
    """The name of the kept result that gives the rows of each sum, if there is one."""
    gradients: list[str]
    """For each input, the name of its gradient if that is needed."""
    wanted: Wanted


@lru_cache(256)
def _roles(
    operator: Operator,
    keys: tuple[str, ...],
    ignore: tuple[str, ...],
    needed: tuple[bool, ...],
    results: tuple[str, ...],
) -> _Roles:
    main = operator.differentiated
    # A result that has to be asked for is tracked, so that a term in it is an error and is not lost.
    tracked = [each.name for each in operator.outputs if each.on_request and each.kind is Kind.FLOAT]
    tracked += main, SEQUENCE_LOSS.name, *(each.name for each in operator.gradients)
    stored = [each.name for each in operator.stored if each.kind is not Kind.FLOAT and each.shape != "*"]
    levels = levels_in(results, main) if SEQUENCE_LOSS.name in results else []
    gradients = [
        gradient_name(operator, keys, ignore, key) if is_needed and main in results else ""
        for key, is_needed in zip(keys, needed, strict=True)
    ]
    return _Roles(
        constants=[at for at, name in enumerate(results) if name not in tracked],
        main=results.index(main) if main in results else None,
        inputs=[at for at, key in enumerate(keys) if main in results and not is_for_the_gradient(operator, key)],
        kept=[at for at, name in enumerate(results) if name in stored or name in levels[-1:]],
        has_sums=SEQUENCE_LOSS.name in results,
        offsets=levels[-1] if levels else "",
        gradients=gradients,
        wanted=Wanted(tuple(filter(None, gradients))),
    )


@dataclass(slots=True)
class _Node:
    """The arguments of a node that are no tensors."""

    call: Call
    keys: tuple[str, ...]
    results: tuple[str, ...] = ()
    """The forward pass fills in its results' names."""


def _to_rows(sums: torch.Tensor, loss_shape: torch.Size, offsets: torch.Tensor | None) -> torch.Tensor:
    """The gradient of each sequence's sum, for each of its rows."""
    if offsets is None:
        return sums.expand(-1, math.prod(loss_shape) // torch.sym_max(sums.shape[0], 1)).reshape(loss_shape)
    rows = torch.arange(loss_shape.numel(), device=sums.device)
    return sums[torch.searchsorted(offsets[1:].to(sums.device), rows, right=True)].view(loss_shape)


def shaped_like(tensor: torch.Tensor, results: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    """The gradient `name` as autograd wants it for `tensor`. It casts the type itself."""
    values = results[name]
    rows = results.get(sparse_names(name)[0])
    if values.is_cuda and not tensor.is_cuda:
        values = values.cpu()
        rows = None if rows is None else rows.cpu()
    shape = tensor.shape
    if rows is None:
        return values if values.shape == shape else values.reshape(shape)
    values = values if len(shape) == 2 else values.reshape(-1, *shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False, is_coalesced=True)


def _refuse_forward_mode() -> NoReturn:
    raise NotImplementedError("opcli's operators have no forward-mode derivative. Use the backward mode")


def _refuse_slope(call: Call, name: str, slope: torch.Tensor) -> None:
    if name.endswith(GRAD):
        raise RuntimeError("opcli's operators have no second derivative")
    problem = f"{call.operator.name} has no gradient for its result {name}. Detach it"
    if not call.is_dispatched or is_transformed():
        raise RuntimeError(problem)
    assert_in_graph((slope == 0).all(), problem)  # a graph gives zeros to a result that it only returns


class _Transformable(torch.autograd.Function):
    """In the form that torch.func needs."""

    @staticmethod
    def forward(node: _Node, *values: Any) -> tuple[torch.Tensor, ...]:
        tensors = dict(zip(node.keys, values, strict=True))
        results = dispatch(node.call, tensors) if node.call.is_dispatched else evaluate(node.call, tensors)
        node.results = tuple(results)
        return tuple(results.values())

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        node, *values = inputs
        ctx.node = node
        ctx.roles = roles = _roles(
            node.call.operator, node.keys, node.call.options.ignore, ctx.needs_input_grad[1:], node.results
        )
        ctx.set_materialize_grads(False)
        if roles.constants:
            ctx.mark_non_differentiable(*[outputs[at] for at in roles.constants])
        if roles.main is None:
            return
        if roles.has_sums:
            ctx.shape = outputs[roles.main].shape
        ctx.others = {}
        saved = {}
        for at in roles.inputs:
            if isinstance(values[at], torch.Tensor):
                saved[node.keys[at]] = values[at]
            else:
                ctx.others[node.keys[at]] = np.array(values[at])
        for at in roles.kept:
            saved[node.results[at]] = outputs[at]
        ctx.saved_keys = tuple(saved)
        ctx.save_for_backward(*saved.values())

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # `backward()` is called within a compiled function
            return torch.compiler.disable(_Transformable.backward)(ctx, *slopes)
        node = ctx.node
        roles = ctx.roles
        operator = node.call.operator
        dy = sums = None
        for name, slope in zip(node.results, slopes, strict=True):
            if name == operator.differentiated:
                dy = slope
            elif name == SEQUENCE_LOSS.name:
                sums = slope
            elif slope is not None:
                _refuse_slope(node.call, name, slope)
        if (dy is None and sums is None) or not roles.wanted.outputs:
            return (None,) * (1 + len(node.keys))
        tensors = dict(zip(ctx.saved_keys, ctx.saved_tensors, strict=True), **ctx.others)
        offsets = tensors.pop(roles.offsets, None)
        if sums is not None:
            dy = _to_rows(sums, ctx.shape, offsets) + (0 if dy is None else dy)
        tensors[operator.incoming.name] = dy
        call = node.call.asking(roles.wanted)
        if not call.is_dispatched and is_watched():  # only the backward pass is traced or transformed
            call, tensors = for_dispatch(call, tensors)
        results = run_call(call, tensors)
        found = [None]
        for key, name in zip(node.keys, roles.gradients, strict=True):
            found.append(shaped_like(tensors[key], results, name) if name else None)
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode()

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], node: _Node, *values: Any) -> tuple[Any, Any]:
        """One call for each member of the batch."""
        members = []
        for at in range(info.batch_size):
            chosen = (
                value if axis is None else value.select(axis, at) for value, axis in zip(values, axes[1:], strict=True)
            )
            members.append(run_call(node.call, dict(zip(node.keys, chosen, strict=True))))
        node.results = tuple(members[0])
        return tuple(torch.stack([member[name] for member in members]) for name in node.results), 0


class _Eager(torch.autograd.Function):
    """The same in the older form, which spares each call a look at its signature."""

    backward = staticmethod(_Transformable.backward)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = _Transformable.forward(*inputs)
        _Transformable.setup_context(ctx, inputs, outputs)
        return outputs


def is_tracked(tensors: Mapping[str, Any]) -> bool:
    """Whether autograd records a call on these. A tangent, which it would lose, is refused."""
    if has_tangent(tensors.values()):
        _refuse_forward_mode()
    if torch.is_grad_enabled():
        for value in tensors.values():
            if getattr(value, "requires_grad", False):
                return True
    return False


def run_call(call: Call, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The results, with their place in autograd's graph."""
    transformed = is_transformed()
    if not (is_tracked(tensors) or transformed or is_jit_tracing()):  # torch.jit.trace records a node as a whole
        return dispatch(call, tensors) if call.is_dispatched else evaluate(call, tensors)
    main = call.operator.differentiated
    outputs, also, grad_ones = call.wanted
    adds_main = outputs is not None and main and main not in outputs and not call.wanted.is_backward
    node = _Node(call.asking(Wanted(outputs, (*also, main), grad_ones)) if adds_main else call, tuple(tensors))
    if transformed:
        values = _Transformable.apply(node, *tensors.values())
    else:
        values = apply_directly(_Eager, node, tensors.values())
    results = dict(zip(node.results, values, strict=True))
    if adds_main:  # the backward pass needs its shape and its LoD, and the caller does not
        return {name: value for name, value in results.items() if name.partition("@LOD")[0] != main}
    return results
