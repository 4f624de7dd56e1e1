"""embedding-pool in plain float64 NumPy: the lookup, and then sequence-pool's reference."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import row_sparse
from opcli.ops.sequence_pool import reference as pool


def _looked_up(t: Tensors, attrs: Attrs) -> tuple[Array, Array, Array, Tensors]:
    """The rows that count, their ids and weights, and sequence-pool's inputs."""
    rows = np.flatnonzero(t["Ids"][:, 0] != attrs["padding_idx"])
    ids = t["Ids"][rows, 0]
    weights = t["Weights"][rows] if "Weights" in t else np.ones((len(rows), 1))
    return rows, ids, weights, {"X": t["W"][ids] * weights, "X@LOD0": np.searchsorted(rows, t["Ids@LOD0"])}


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    rows, _, _, inner = _looked_up(t, attrs)
    results = pool.forward(inner, attrs, compat)
    if "MaxIndex" in results:
        results["MaxIndex"] = np.append(rows, -1)[results["MaxIndex"]].astype(np.int32)
    return results


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    rows, ids, weights, inner = _looked_up(t, attrs)
    slopes = pool.gradient(inner | {"Out@GRAD": t["Out@GRAD"]}, attrs, compat)["X@GRAD"]
    dw = np.zeros_like(t["W"])
    dweights = np.zeros(t["Ids"].shape)
    np.add.at(dw, ids, slopes * weights)
    dweights[rows, 0] = (slopes * t["W"][ids]).sum(1)
    results = row_sparse("W@GRAD", dw, ids) if attrs["is_sparse"] else {"W@GRAD": dw}
    return results | ({"Weights@GRAD": dweights} if "Weights" in t else {})
