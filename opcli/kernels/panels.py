"""Logits X·Wᵀ, a panel at a time, for the losses whose logits never exist."""

from collections.abc import Iterator
from typing import Any

from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, rank, team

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


def logits(launcher: Launcher, x: Any, w: Any) -> Any:
    z = launcher.empty((len(x), len(w)), x.dtype)
    launcher.matmul(x, w, z, flip_b=True)
    return z


def set_to(i: int, value: float, out: Matrix) -> None:
    for c in range(rank(), out.shape[1], team()):
        out[i, c] = value


def ones(launcher: Launcher, rows: int, dtype: Any) -> Any:
    """A column, whose product with a panel of slopes gives the bias's gradient."""
    column = launcher.empty((rows, 1), dtype)
    launcher.run(set_to, rows, 0, 1.0, column)
    return column
