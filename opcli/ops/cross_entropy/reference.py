"""cross-entropy in plain float64 NumPy."""

import numpy as np

from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import tol


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    if attrs["soft_label"]:
        return {"Y": -(t["Label"] * tol(np.log(t["X"]))).sum(1, keepdims=True)}
    return {"Y": -tol(np.log(np.take_along_axis(t["X"], t["Label"], 1)))}


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    pull = t["Label"] * t["Y@GRAD"] if attrs["soft_label"] else np.zeros_like(t["X"])
    if not attrs["soft_label"]:
        np.put_along_axis(pull, t["Label"], t["Y@GRAD"], 1)
    quotient = pull / t["X"]
    overflows = np.isinf(quotient.astype(attrs["dtype"]))  # it may in float32 alone
    return {"X@GRAD": np.where(pull == 0, 0, -tol(np.where(overflows, quotient * np.inf, quotient)))}
