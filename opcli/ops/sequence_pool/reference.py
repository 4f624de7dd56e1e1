"""sequence-pool in plain float64 NumPy, one sequence at a time."""

from itertools import pairwise

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors


def _chosen(rows: Array, pooltype: str, compat: bool) -> Array:
    """For each column, the row of the sequence that MAX, FIRST or LAST takes."""
    if pooltype != "MAX":
        return np.full(rows.shape[1:], 0 if pooltype == "FIRST" else len(rows) - 1)
    if compat:
        rows = np.concatenate([rows[:1], np.where(np.isnan(rows[1:]), -np.inf, rows[1:])])
    return np.asarray(rows.argmax(0))


def _weight(length: int, pooltype: str) -> float:
    return {"SUM": 1, "AVERAGE": 1 / length, "SQRT": length**-0.5}[pooltype]


def _pooled(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    x = t["X"]
    offsets = t["X@LOD0"]
    pooltype = attrs["pooltype"]
    out = np.full((len(offsets) - 1, *x.shape[1:]), attrs["pad_value"], np.float64)
    index = np.full(out.shape, -1, np.int32)
    for s, (begin, end) in enumerate(pairwise(offsets)):
        if begin == end:
            continue
        if pooltype in ("MAX", "FIRST", "LAST"):
            chosen = _chosen(x[begin:end], pooltype, compat)
            out[s] = np.take_along_axis(x[begin:end], chosen[None], 0)[0]
            index[s] = begin + chosen
        else:
            out[s] = x[begin:end].sum(0) * _weight(end - begin, pooltype)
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
    for s, (begin, end) in enumerate(pairwise(t["X@LOD0"])):
        if begin == end:
            continue
        if pooltype in ("MAX", "FIRST", "LAST"):
            np.put_along_axis(dx[begin:end], _chosen(x[begin:end], pooltype, compat)[None], dy[s], 0)
        else:
            dx[begin:end] = dy[s] * _weight(end - begin, pooltype)
    return {"X@GRAD": dx}
