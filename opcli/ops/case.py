"""The records in an operator's `cases.py` and `bench.py`, and the random tensors that they are made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opcli.host import PLAIN_TYPES, Array, threads

Tensors: TypeAlias = dict[str, Array]
Attrs: TypeAlias = dict[str, Any]
Rng: TypeAlias = np.random.Generator
Sizes: TypeAlias = Mapping[str, int]
BEYOND_16_BITS = 66_000
ANY_SIZE = range(1, 2 * BEYOND_16_BITS)
MOST_TABLE = 10**8  # entries, in a random workload
DRAWN = 1 << 22  # numbers that one thread draws at a time


@dataclass(frozen=True)
class Case:
    """Forward inputs in float64, under their exact names and shapes."""

    name: str
    tensors: Tensors
    attrs: Attrs = field(default_factory=dict)
    smooth: bool = True
    """Finite differences have something to check."""
    compat_only: bool = False
    """The case is refused unless under `--compat paddle`."""
    extension: bool = False
    """The case goes beyond the operator's plain form, so a port need not take it."""
    types: tuple[str, ...] = PLAIN_TYPES
    """Those in which it comes, unless others are asked for."""
    is_large: bool = False
    """`opcli cases` leaves it out by default."""


class Space(NamedTuple):
    """The jobs from which an operator's further cases are derived."""

    build: Callable[[Rng, Sizes, str], Case]
    """Ordinary values at these sizes, in one of the `forms` or else, for "", in the usual one."""
    axes: Mapping[str, range]
    """The sizes that each symbol may have. A pool has B sequences of up to T rows."""
    forms: tuple[str, ...] = ()
    """The other sets of inputs that the operator takes."""


class Refusal(NamedTuple):
    """Bad input, and a part of the message that it must get."""

    words: str
    tensors: Tensors
    attrs: Attrs
    grad: bool = False
    """The gradient is refused. The output's gradient is ones, unless it is among the tensors."""


@dataclass(frozen=True)
class Workload:
    """`build(rng, **sizes)` gives float32 inputs and their attributes."""

    name: str
    build: Callable[..., tuple[Tensors, Attrs]]
    sizes: dict[str, int]
    dtype: str = "float32"


class Peer(NamedTuple):
    """Another library's way to an operator's main output, and to its gradients in the order of the inputs.

    Building one is not timed. A PyTorch peer leaves `gradient` to autograd.
    """

    forward: Callable[[], Any]
    gradient: Callable[[], list[Any]] | None = None
    compiles: bool = True
    """torch.compile has something to fuse in `forward`."""
    other: Callable[[], Any] | None = None
    """A second way to the same result."""


def offsets(lengths: Iterable[int] | Array) -> Array:
    return np.append(0, np.cumsum(np.asarray(lengths, np.int64)))


def indices(rng: Rng, limit: int, *shape: int) -> Array:
    """In [0, limit). The last entry is the highest, and the first the lowest."""
    values = rng.integers(0, limit, shape)
    values.flat[:1] = 0
    values.flat[-1:] = limit - 1
    return values


def lengths(rng: Rng, sizes: Sizes) -> Array:
    """B lengths, of which the last is T. Where T is aligned, they all are T; and else a few are 0."""
    drawn = np.full(sizes["B"], sizes["T"])
    if sizes["T"] % 8:
        drawn = rng.integers(1, sizes["T"] + 1, sizes["B"])
        drawn[1::10] = 0
    drawn[-1] = sizes["T"]
    return drawn


def normal(rng: Rng, *shape: int) -> Array:
    values = np.empty(shape, np.float32)
    parts = [values.reshape(-1)[at : at + DRAWN] for at in range(0, values.size, DRAWN)]
    tasks = zip(rng.spawn(len(parts)), parts, strict=True)
    threads.each(tasks, lambda task: task[0].standard_normal(out=task[1], dtype=np.float32), threads.usable_cores())
    return values


def zipf(rng: Rng, classes: int, *shape: int) -> Array:
    """Labels as frequent as the words of a text."""
    return ((classes + 1.0) ** rng.random(shape)).astype(np.int64) - 1


def between(rng: Rng, least: int, most: int) -> int:
    """Each order of magnitude is as likely."""
    return int(least * (most / least) ** rng.random())


def size(rng: Rng, most: int, least: int = 1) -> int:
    """Each order of magnitude is as likely, and half of the sizes lie at or beside a power of two."""
    drawn = least * (most / least) ** rng.random()
    drawn = 2 ** round(np.log2(drawn)) + rng.integers(-1, 2) if rng.random() < 0.5 else drawn
    return int(np.clip(drawn, least, most))


def padding_mask(rng: Rng, sequences: int, length: int) -> Array:
    """Each sequence has from a quarter of `length` to all of it."""
    return (np.arange(length) < rng.integers(-(-length // 4), length + 1, (sequences, 1))).astype(np.int64)


def changed(tensors: Tensors, name: str, at: Any, value: Any) -> Tensors:
    """The tensors with one entry replaced."""
    copy = tensors[name].astype(np.result_type(tensors[name], value))
    copy[at] = value
    return tensors | {name: copy}


def without(tensors: Tensors, *names: str) -> Tensors:
    return {name: value for name, value in tensors.items() if name not in names}


def is_plain(t: dict[str, Any], attrs: Attrs) -> bool:
    """Whether a job has no padding, no soft labels and none of the settings that most peers lack."""
    labels = t.get("Label", t.get("Labels"))
    if "Mask" in t or "LossMask" in t or attrs.get("padding_idx") is not None or attrs.get("logit_scale", 1) != 1:
        return False
    if (
        any(map(attrs.get, ("shift", "soft_label", "label_smoothing", "softcap", "normalize")))
        or attrs.get("axis", -1) != -1
    ):
        return False
    return labels is None or (labels.ndim == 2 and not (labels == attrs.get("ignore_index", -1)).any())


def on_device(torch: Any, array: Array, like: Any) -> Any:
    """For a PyTorch peer: an array beside the tensor `like`, and if it holds floats, in its type."""
    return torch.as_tensor(array, dtype=like.dtype if array.dtype.kind == "f" else None, device=like.device)
