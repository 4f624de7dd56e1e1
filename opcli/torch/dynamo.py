"""How torch.compile enters `run`. Importing Dynamo takes a second, so this module is imported only from within it."""

from typing import Any

import torch

from opcli import ops
from opcli.storage.spelling import level_name
from opcli.torch.route import route

_untraced = torch.compiler.disable(route)
"""After a break in the graph, Dynamo would else trace it."""


@torch.compiler.assume_constant_result
def _possible_results(operator: str, levels: int) -> tuple[str, ...]:
    names: list[str] = []
    for tensor in ops.find(operator)[0].outputs:
        names += tensor.name, *(level_name(tensor.name, number) for number in range(levels if tensor.lod else 0))
    return tuple(names)


@torch.compiler.allow_in_graph
def _as_node(operator: str, tensors: dict[str, Any], rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """Dynamo leaves this to the next stage, which runs it on tensors without data. A node cannot return a dict."""
    results = _untraced(operator, tensors, *rest)
    return tuple(map(results.get, _possible_results(operator, len(tensors))))


def in_the_graph(operator: str, tensors: dict[str, Any], rest: tuple[Any, ...]) -> Any:
    """`rest` is the further arguments of `route`."""
    pairs = zip(_possible_results(operator, len(tensors)), _as_node(operator, tensors, rest), strict=True)
    return {name: value for name, value in pairs if value is not None}


@torch.compiler.disable(reason="PyTorch cannot carry a sparse gradient (is_sparse) through a compiled graph")
def outside_the_graph(operator: str, tensors: dict[str, Any], rest: tuple[Any, ...]) -> Any:
    return route(operator, tensors, *rest)
