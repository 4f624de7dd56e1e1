"""One evaluation of an operator on real tensors. It knows nothing of autograd or of graphs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from opcli.devices import torch_memory
from opcli.engine.bind.names import meaning_of
from opcli.engine.bind.tensors import Binding
from opcli.engine.call import Caller, caller
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host import BFLOAT16
from opcli.ops.declare import Operator
from opcli.ops.tensors import GRAD
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files
from opcli.storage.spelling import normal


class Options(NamedTuple):
    """The arguments of `opcli.run` that both passes share."""

    threads: int | None = None
    memory: int | None = None
    compat: str | None = None
    uint16: str | None = None
    ignore: tuple[str, ...] = ()


class Wanted(NamedTuple):
    """The results to compute, as in a `Request`."""

    outputs: tuple[str, ...] | None = None
    also: tuple[str, ...] = ()
    grad_ones: bool = False

    @property
    def gradients(self) -> list[str]:
        return [name for name in (*(self.outputs or ()), *self.also) if name.endswith(GRAD)]

    @property
    def is_backward(self) -> bool:
        """Whether it is a backward pass, and not a forward pass that may bring gradients along."""
        return bool(self.gradients) and not self.grad_ones


class Call(NamedTuple):
    """All but the tensors."""

    operator: Operator
    options: Options
    attributes: Mapping[str, Any]
    wanted: Wanted
    is_dispatched: bool
    """It goes through the registered operator, because something traces or transforms it."""

    def asking(self, wanted: Wanted) -> "Call":
        return Call(self.operator, self.options, self.attributes, wanted, self.is_dispatched)

    def fields(self) -> dict[str, Any]:
        """Those of its `Request`, but for the device and the attributes."""
        return _fields(self.options, self.wanted, self.is_dispatched)


def _fields(options: Options, wanted: Wanted, is_dispatched: bool) -> dict[str, Any]:
    """A gradient for ones is yet to be scaled, so it is not rounded to 16 bits."""
    own = {"grad": bool(wanted.gradients), "narrows": not wanted.grad_ones, "always_packed": is_dispatched}
    return options._asdict() | wanted._asdict() | own


@lru_cache(256)
def _caller(operator: Operator, options: Options, wanted: Wanted, is_dispatched: bool, device: str) -> Caller:
    warns = not is_dispatched and not wanted.is_backward
    return caller(operator.name, device=device, warns=warns, **_fields(options, wanted, is_dispatched))


@lru_cache(256)
def bound_names(operator: Operator, keys: tuple[str, ...], ignore: tuple[str, ...]) -> dict[str, str]:
    """For each key that is bound to an input, the input's name. The keys alone decide that."""
    with Files() as files:
        binding = Binding(Request(operator.name, ignore=ignore), Arrays(dict.fromkeys(keys, 0)), files)
    return {member.name: name for name, member in binding.members.items()}


@lru_cache(256)
def is_for_the_gradient(operator: Operator, key: str) -> bool:
    """Whether only a gradient would read the tensor under this key."""
    return bool(operator.differentiated and meaning_of(key, (*operator.stored, operator.incoming)))


def attribute_named(operator: Operator, key: str) -> Any:
    """The attribute that a key among the tensors gives, or None."""
    return next((each for each in operator.attributes if normal(each.name) == normal(key)), None)


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor over the same memory."""
    if type(array) is np.ndarray:
        if array.dtype.kind == "V":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    return torch_memory.as_tensor(array)


def _as_array(key: str, tensor: torch.Tensor) -> Any:
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy(force=True).view(BFLOAT16)
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{key} cannot be read as an array: {error}") from error


def evaluate(call: Call, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    device = "cpu"
    arrays = {}
    for key, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            arrays[key] = value
        elif value.is_cpu:
            arrays[key] = _as_array(key, value)
        elif value.is_cuda and value.layout is torch.strided:
            arrays[key] = value.contiguous()
            device = "gpu"
        else:
            raise InputError(f"{key} must be a dense tensor on the CPU or on a CUDA device")
    results = _caller(call.operator, call.options, call.wanted, call.is_dispatched, device)(arrays, call.attributes)
    return {name: as_tensor(array) for name, array in results.items() if array.shape}  # a sparse height is not needed
