"""The private parts of PyTorch that opcli uses. pyproject.toml caps its version."""

from typing import Any


def current_stream(torch: Any, ordinal: int) -> int:
    """The handle of a card's current stream, without the Python object that `torch.cuda.current_stream` builds."""
    return int(torch._C._cuda_getCurrentRawStream(ordinal))


def allow_repeated_backward() -> None:
    """Keep torch.compile from reusing a graph's saved tensors, which would forbid a second backward pass."""
    from torch._functorch import config

    config.donated_buffer = False
