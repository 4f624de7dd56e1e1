"""Calls a registered operator, so that PyTorch sees the call."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from opcli.errors import InputError, UnusedWarning
from opcli.ops.declare import Operator
from opcli.torch.call import Call, attribute_named
from opcli.torch.outline import compile_call

NAMESPACE = "opcli"


def registered_name(operator: Operator) -> str:
    return operator.name.replace("-", "_")


def registered(operator: Operator) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), registered_name(operator)).default


def for_dispatch(call: Call, given: Mapping[str, Any]) -> tuple[Call, dict[str, torch.Tensor]]:
    """The same call as a schema allows it: tensors are tensors, and attributes have their own types.

    An attribute that each job brings itself, such as a seed, may be symbolic or a tensor.
    """
    operator = call.operator
    attributes = {name: value for name, value in call.attributes.items() if value is not None}
    tensors = {}
    for key, value in given.items():
        if isinstance(value, torch.Tensor):
            tensors[key] = value
        elif attribute := attribute_named(operator, key):
            if key not in call.options.ignore:
                attributes.setdefault(attribute.name, value)
        elif not isinstance(value, str | bytes):
            is_double = not hasattr(value, "dtype") and torch.as_tensor(value).is_floating_point()
            tensors[key] = torch.as_tensor(value, dtype=torch.float64 if is_double else None)
        else:
            raise InputError(f"{key} is text, which a graph cannot hold among its tensors. Leave it out")
    for attribute in (each for each in operator.attributes if each.name in attributes):
        value = attributes[attribute.name]
        if isinstance(value, torch.Tensor) and attribute.derive:
            tensors[attribute.name] = attributes.pop(attribute.name)
        elif isinstance(value, torch.Tensor):
            raise InputError(f"{attribute.name} is a tensor, whose value a graph does not know. Give it as a number")
        elif not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            attributes[attribute.name] = attribute.from_flag(value)
        elif not attribute.derive:
            attributes[attribute.name] = attribute.type(value)
    return call._replace(attributes=attributes, is_dispatched=True), tensors


def dispatch(call: Call, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    compiled = compile_call(call, tensors)
    unused = [key for key in compiled.inputs.unused_tensors if key not in call.options.ignore]
    if unused and not call.wanted.is_backward:
        warnings.warn(UnusedWarning.of(unused), stacklevel=2)
    results = compiled.result_names()
    options = {name: value for name, value in call.options._asdict().items() if value}
    arguments = list(tensors.values()), list(tensors), results, call.wanted.grad_ones
    values = registered(call.operator)(*arguments, **options, **call.attributes)
    return dict(zip(results, values, strict=True))
