"""Logits X·Wᵀ, a panel at a time, for the losses whose logits never exist."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    cast,
    expm1_nonpositive,
    load,
    present,
    rank,
    store,
    team,
    team_barrier,
    where,
)

LEAST_ROWS = 256  # below this a product spends too much of its time on packing W


def panel_rows(launcher: Launcher, columns: int, dtype: Any) -> int:
    """The rows of a panel with these columns."""
    return max(
        launcher.panel_bytes // (columns * dtype.itemsize),
        min(LEAST_ROWS, 8 * launcher.panel_bytes // (columns * dtype.itemsize)),
        1,
    )


def spans(count: int, most: int) -> Iterator[slice]:
    """Ranges of about equal size, so that the last is no sliver."""
    step = max(-(-count // -(-max(count, 1) // most)), 1)
    step += -step % 16 if step > 16 else 0
    return (slice(at, min(at + step, count)) for at in range(0, count, step))


def logits(launcher: Launcher, x: Any, w: Any, dtype: Any) -> Any:
    z = launcher.empty((len(x), len(w)), dtype)
    launcher.matmul(x, w, z, flip_b=True)
    return z


class Head(NamedTuple):
    """What turns a panel of products into logits."""

    bias: Matrix
    """The bias of its columns as one row, or None."""
    scale: float
    cap: float
    """0 is none."""


def _tanh(x: Vector) -> Vector:
    small = expm1_nonpositive(abs(x) * -2)
    size = -small / (small + 2)
    return where(x < 0, -size, size)


def finish_logits(i: int, z: Matrix, head: Head) -> None:
    if present(head.bias) or head.scale != 1 or head.cap != 0:
        for c in range(rank() * LANES, z.shape[1], team() * LANES):
            products = load(z, i, c) + cast(load(head.bias, 0, c), z) if present(head.bias) else load(z, i, c)
            if head.cap != 0:
                store(z, i, c, _tanh(products * (head.scale / head.cap)) * head.cap)
            else:
                store(z, i, c, products * head.scale)
        team_barrier()  # so that no thread reads a logit that is not finished


def through_head(slopes: Any, logits: Any, head: Head) -> Any:
    """The gradient of the products, from that of their logits. Both are numbers, or both vectors."""
    if head.cap == 0:
        return slopes * head.scale
    return slopes * (head.cap - logits) * (head.cap + logits) * (head.scale / (head.cap * head.cap))


def set_to(i: int, value: float, out: Matrix) -> None:
    for c in range(rank(), out.shape[1], team()):
        out[i, c] = value


def ones(launcher: Launcher, rows: int, dtype: Any) -> Any:
    """A column, whose product with a panel of slopes gives the bias's gradient."""
    column = launcher.empty((rows, 1), dtype)
    launcher.run(set_to, rows, 0, 1.0, column)
    return column
