"""sequence-pool in plain float64 NumPy."""

from collections.abc import Iterator

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors


def _by_length(offsets: Array) -> Iterator[tuple[Array, Array]]:
    """For each length but 0, the S sequences that have it, and the numbers [S, length] of their rows."""
    lengths = np.diff(offsets)
    for length in np.unique(lengths[lengths > 0]):
        sequences = np.flatnonzero(lengths == length)
        yield sequences, offsets[sequences, None] + np.arange(length)


def _chosen(rows: Array, pooltype: str, compat: bool) -> Array:
    """For each sequence and column, the step that MAX, FIRST or LAST takes."""
    if pooltype != "MAX":
        return np.full(rows[:, :1].shape, 0 if pooltype == "FIRST" else rows.shape[1] - 1)
    if compat:
        rows = np.concatenate([rows[:, :1], np.where(np.isnan(rows[:, 1:]), -np.inf, rows[:, 1:])], 1)
    return rows.argmax(1, keepdims=True)


def _weight(length: int, pooltype: str) -> float:
    return {"SUM": 1, "AVERAGE": 1 / length, "SQRT": length**-0.5}[pooltype]


def _pooled(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    x = t["X"]
    pooltype = attrs["pooltype"]
    out = np.full((len(t["X@LOD0"]) - 1, *x.shape[1:]), attrs["pad_value"], np.float64)
    index = np.full(out.shape, -1, np.int32)
    for sequences, numbers in _by_length(t["X@LOD0"]):
        rows = x[numbers]
        if pooltype in ("MAX", "FIRST", "LAST"):
            chosen = _chosen(rows, pooltype, compat)
            out[sequences] = np.take_along_axis(rows, chosen, 1)[:, 0]
            index[sequences] = (chosen[:, 0].T + numbers[:, 0]).T
        else:
            out[sequences] = rows.sum(1) * _weight(rows.shape[1], pooltype)
    return {"Out": out} | ({"MaxIndex": index} if pooltype == "MAX" and not attrs.get("is_test") else {})


def _by_row(values: Array) -> Array:
    """The sum of each row, with as many axes."""
    return values.sum(tuple(range(1, values.ndim)), keepdims=True)


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    results = _pooled(t, attrs, compat)
    if attrs["normalize"]:
        results["Out"] /= np.maximum(np.sqrt(_by_row(results["Out"] ** 2)), 1e-12)
    return results


def _before_norm(pooled: Array, dy: Array) -> Array:
    norms = np.sqrt(_by_row(pooled**2))
    units = pooled / norms
    return np.where(norms < 1e-12, dy / 1e-12, (dy - units * _by_row(units * dy)) / norms)


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    x = t["X"]
    dy = _before_norm(_pooled(t, attrs, compat)["Out"], t["Out@GRAD"]) if attrs["normalize"] else t["Out@GRAD"]
    pooltype = attrs["pooltype"]
    dx = np.zeros_like(x)
    for sequences, numbers in _by_length(t["X@LOD0"]):
        slopes = dy[sequences, None]
        if pooltype in ("MAX", "FIRST", "LAST"):
            routed = np.zeros(numbers.shape + x.shape[1:])
            np.put_along_axis(routed, _chosen(x[numbers], pooltype, compat), slopes, 1)
            dx[numbers] = routed
        else:
            dx[numbers] = slopes * _weight(numbers.shape[1], pooltype)
    return {"X@GRAD": dx}
