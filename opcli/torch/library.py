"""Registers each operator with torch.library, as `torch.ops.opcli.NAME`. The schema follows from its declaration.

Each is `opcli.run` with lists in place of dictionaries: it takes tensors and their names, and returns the results
that are named, gradients among them. Every check of an eager call runs in it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opcli import ops
from opcli.devices.torch_internals import below_autograd
from opcli.errors import InputError
from opcli.ops.declare import Operator
from opcli.torch.autograd import is_tracked, run_call
from opcli.torch.call import Call, Options, Wanted, evaluate
from opcli.torch.dispatch import NAMESPACE, registered, registered_name
from opcli.torch.outline import Outline

TYPES = {int: "int", float: "float", bool: "bool", str: "str", list: "str[]"}
OPTIONS = "int? threads=None, int? memory=None, str? compat=None, str? uint16=None, str[]? ignore=None"

_library = torch.library.Library(NAMESPACE, "DEF")


def _schema(operator: Operator) -> str:
    attributes = (f"{'SymInt' if each.derive else TYPES[each.type]}? {each.name}=None" for each in operator.attributes)
    keywords = ", ".join((OPTIONS, *attributes))
    return f"(Tensor[] tensors, str[] names, str[] results, bool grad_ones=False, *, {keywords}) -> Tensor[]"


def _unpacked(
    operator: Operator,
    tensors: Sequence[torch.Tensor],
    names: Sequence[str],
    results: Sequence[str],
    grad_ones: bool = False,
    **keywords: Any,
) -> tuple[Call, dict[str, torch.Tensor], Sequence[str]]:
    options = Options(*(keywords.pop(name, None) for name in Options._fields))
    outputs = tuple(dict.fromkeys(name.partition("@LOD")[0].removesuffix("@ROWS") for name in results))
    attributes = {name: value for name, value in keywords.items() if value is not None}
    call = Call(
        operator, options._replace(ignore=tuple(options.ignore or ())), attributes, Wanted(outputs, (), grad_ones), True
    )
    return call, dict(zip(names, tensors, strict=True)), results


def _chosen(call: Call, found: dict[str, torch.Tensor], results: Sequence[str]) -> list[torch.Tensor]:
    for name in (name for name in results if name not in found):
        raise InputError(f"the graph expects {name}, but this job of {call.operator.name} gives {', '.join(found)}")
    return [found[name] for name in results]


def _real(operator: Operator, *args: Any, **keywords: Any) -> list[torch.Tensor]:
    if torch.compiler.is_dynamo_compiling():  # Dynamo has fallen back to eager, and looks at each frame
        return torch.compiler.disable(_real)(operator, *args, **keywords)
    call, tensors, results = _unpacked(operator, *args, **keywords)
    derived = {
        each.name: tensors.pop(each.name).item() for each in operator.attributes if each.derive and each.name in tensors
    }
    found = evaluate(call._replace(attributes={**derived, **call.attributes}), tensors)
    return _chosen(call, found, results)


def _fake(operator: Operator, *args: Any, **keywords: Any) -> list[torch.Tensor]:
    call, tensors, results = _unpacked(operator, *args, **keywords)
    outline = Outline(call, tensors, lambda: torch.library.get_ctx().new_dynamic_size())
    leader = max(tensors.values(), key=lambda tensor: not tensor.is_cpu)
    return [leader.new_empty(shape, dtype=dtype) for shape, dtype in map(outline.of, results)]


def _with_autograd(operator: Operator, *args: Any, **keywords: Any) -> list[torch.Tensor]:
    call, tensors, results = _unpacked(operator, *args, **keywords)
    if is_tracked(tensors):
        return _chosen(call, run_call(call, tensors), results)
    with below_autograd():
        return registered(operator)(*args, **keywords)


def register() -> None:
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe  # a call waits for its kernels' checks
    for operator in ops.operators():
        name = registered_name(operator)
        _library.define(name + _schema(operator), tags=tags)
        _library.impl(name, partial(_real, operator), "CompositeExplicitAutograd")
        _library.impl(name, partial(_with_autograd, operator), "Autograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", partial(_fake, operator), lib=_library)
