"""The records in an operator's `cases.py` and `bench.py`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opcli.host import Array

Tensors: TypeAlias = dict[str, Array]
Attrs: TypeAlias = dict[str, Any]
Rng: TypeAlias = np.random.Generator


@dataclass(frozen=True)
class Case:
    """Forward inputs in float64, under their exact names and shapes."""

    name: str
    tensors: Tensors
    attrs: Attrs = field(default_factory=dict)
    smooth: bool = True
    """Finite differences have something to check."""
    compat_only: bool = False
    """It is refused unless under `--compat paddle`."""


@dataclass(frozen=True)
class Workload:
    """`build(rng, **sizes)` gives float32 inputs and their attributes."""

    name: str
    build: Callable[..., tuple[Tensors, Attrs]]
    sizes: dict[str, int]


def offsets(lengths: Iterable[int] | Array) -> Array:
    return np.append(0, np.cumsum(np.asarray(lengths, np.int64)))


def normal(rng: Rng, *shape: int) -> Array:
    return rng.standard_normal(shape, np.float32)


def zipf(rng: Rng, classes: int, *shape: int) -> Array:
    """Labels as frequent as the words of a text."""
    return ((classes + 1.0) ** rng.random(shape)).astype(np.int64) - 1


class Peer(NamedTuple):
    """Another library's way to an operator's main output, and to its gradients in the order of the inputs.

    Building one is not timed. A PyTorch peer leaves `gradient` to autograd.
    """

    forward: Callable[[], Any]
    gradient: Callable[[], list[Any]] | None = None
