"""Batch evaluation of PaddlePaddle Fluid operators on Numba kernels."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from opcli.errors import InputError, UnusedWarning
from opcli.testing import verify
from opcli.version import VERSION as __version__

__all__ = ["InputError", "UnusedWarning", "__version__", "run", "verify"]


@cache
def _caller() -> Any:
    """Imported at the first call, so that `--help` stays quick."""
    from opcli.engine.call import caller

    return caller


def run(
    operator: str,
    tensors: Mapping[str, Any],
    *,
    grad: bool = False,
    grad_ones: bool = False,
    outputs: Iterable[str] | None = None,
    device: str = "cpu",
    threads: int | None = None,
    memory: str | int | None = None,
    compat: str | None = None,
    uint16: str | None = None,
    ignore: Iterable[str] = (),
    model: str | os.PathLike[str] | None = None,
    target_model: str | os.PathLike[str] | None = None,
    **attributes: Any,
) -> dict[str, Any]:
    """Evaluate an operator, or with `grad` its gradient, and return its outputs by name.

    Names, checks and kernels are those of `opcli run`, and `tensors` is never modified. One that is None is
    absent. `outputs` chooses the results, and with `grad` may name forward ones too. With `device="gpu"`,
    tensors may already be on the GPU, and the results then stay there. Bad input raises `InputError`.
    A tensor that is not used gives an `UnusedWarning`, unless `ignore` names it. `model` is a model's folder,
    which gives a loss its head, and pooling its attributes.

        >>> run("sequence-pool", {"X": [1.0, 2.0, 5.0], "X@LOD0": [0, 2, 3]}, pooltype="SUM")["Out"]
        array([3., 5.])
    """
    has_defaults = outputs is None and threads is None and memory is None and compat is None and uint16 is None
    has_options = grad or grad_ones or ignore or model or target_model
    if has_defaults and device == "cpu" and not has_options:  # a short key is quicker to look up
        return _caller()(operator)(tensors, attributes)
    call = _caller()(
        operator,
        grad=grad,
        grad_ones=grad_ones,
        outputs=None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs),
        device=device,
        threads=threads,
        memory=memory,
        compat=compat,
        uint16=uint16,
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        model=None if model is None else os.fspath(model),
        target_model=None if target_model is None else os.fspath(target_model),
    )
    return call(tensors, attributes)
