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


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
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


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    x = t["X"]
    pooltype = attrs["pooltype"]
    dx = np.zeros_like(x)
    for s, (begin, end) in enumerate(pairwise(t["X@LOD0"])):
        if begin == end:
            continue
        if pooltype in ("MAX", "FIRST", "LAST"):
            np.put_along_axis(dx[begin:end], _chosen(x[begin:end], pooltype, compat)[None], t["Out@GRAD"][s], 0)
        else:
            dx[begin:end] = t["Out@GRAD"][s] * _weight(end - begin, pooltype)
    return {"X@GRAD": dx}
