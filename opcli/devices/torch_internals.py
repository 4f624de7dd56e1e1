"""The private parts of PyTorch that opcli uses. pyproject.toml caps its version."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

assert_in_graph = torch._assert_async
below_autograd = torch._C._AutoDispatchBelowAutograd


def current_stream(ordinal: int) -> int:
    """The handle of a card's current stream, without the Python object that `torch.cuda.current_stream` builds."""
    return int(torch._C._cuda_getCurrentRawStream(ordinal))


def allow_repeated_backward() -> None:
    """Keep torch.compile from reusing a graph's saved tensors, which would forbid a second backward pass."""
    from torch._functorch import config

    config.donated_buffer = False


is_transformed = _are_functorch_transforms_active
"""Whether a transform of torch.func is running."""
is_jit_tracing = _is_tracing


def is_watched() -> bool:
    """Whether a tracer, a transform or a mode must see each operation."""
    return is_in_torch_dispatch_mode() or is_transformed()


def apply_directly(function: type[torch.autograd.Function], first: Any, values: Iterable[Any]) -> Any:
    """`function.apply(first, *values)` outside any transform, without the Python that PyTorch wraps around it."""
    arguments = [unwrap_if_dead(each) if isinstance(each, torch.Tensor) else each for each in values]
    return super(torch.autograd.Function, function).apply(first, *arguments)


def has_tangent(values: Iterable[Any]) -> bool:
    if forward_ad._current_level < 0:
        return False
    return any(isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in values)


def is_last_backward() -> bool:
    """Within a backward pass, whether it frees the graph."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def example_of(size: Any) -> int:
    """A value that a size may have. A symbolic one stays symbolic."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return 2 if size.node.hint is None else int(size.node.hint)
