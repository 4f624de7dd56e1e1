"""Batch evaluation of PaddlePaddle Fluid operators on Numba kernels."""

from collections.abc import Mapping
from typing import Any

from opcli.errors import InputError
from opcli.version import VERSION as __version__

__all__ = ["InputError", "__version__", "run"]


def run(
    operator: str,
    tensors: Mapping[str, Any],
    *,
    grad: bool = False,
    grad_ones: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    memory: str | int | None = None,
    compat: str | None = None,
    **attributes: Any,
) -> dict[str, Any]:
    """Evaluate an operator, or with `grad` its gradient, and return its outputs by name.

    Names, checks and kernels are those of `opcli run`, and `tensors` is never modified. With `device="gpu"`,
    tensors may already be on the GPU, and the results then stay there. Bad input raises `InputError`.

        >>> run("sequence-pool", {"X": [1.0, 2.0, 5.0], "X@LOD0": [0, 2, 3]}, pooltype="SUM")["Out"]
        array([3., 5.])
    """
    from opcli.engine.in_memory import BUDGET, prepare
    from opcli.engine.request import Request
    from opcli.host.memory import parse_size

    budget = BUDGET if memory is None else parse_size(memory)
    request = Request(
        operator, grad, grad_ones, attributes, device=device, threads=threads, memory=budget, compat=compat
    )
    return prepare(request, tensors)()
