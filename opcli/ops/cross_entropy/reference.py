"""cross-entropy in plain float64 NumPy."""

import numpy as np

from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import tol


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return {"Y": -tol(np.log(np.take_along_axis(t["X"], t["Label"], 1)))}


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    quotient = t["Y@GRAD"] / np.take_along_axis(t["X"], t["Label"], 1)
    slope = -tol(quotient.astype(attrs["dtype"]))  # it may overflow in float32 alone
    dx = np.zeros_like(t["X"])
    np.put_along_axis(dx, t["Label"], np.where(t["Y@GRAD"] == 0, 0, slope), 1)
    return {"X@GRAD": dx}
