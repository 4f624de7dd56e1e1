"""linear-cross-entropy in plain float64 NumPy: the logits in full, and then softmax-cross-entropy's reference."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors
from opcli.ops.softmax_cross_entropy import reference as softmax


def logits(x: Array, w: Array, bias: Array | None, scale: float, cap: float) -> Array:
    z = (x @ w.T + (0 if bias is None else bias.T)) * scale
    return cap * np.tanh(z / cap) if cap else z


def own_logits(t: Tensors, attrs: Attrs) -> Array:
    return logits(t["X"], t["W"], t.get("Bias"), attrs["logit_scale"], attrs["softcap"])


def through_head(t: Tensors, attrs: Attrs, dz: Array) -> Tensors:
    """The gradients of the inputs, from that of the logits."""
    dz = dz * attrs["logit_scale"]
    if cap := attrs["softcap"]:
        dz = dz / np.cosh(logits(t["X"], t["W"], t.get("Bias"), attrs["logit_scale"] / cap, 0)) ** 2
    return {"X@GRAD": dz @ t["W"], "W@GRAD": dz.T @ t["X"]} | ({"Bias@GRAD": dz.sum(0)[:, None]} if "Bias" in t else {})


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return softmax.forward(t | {"Logits": own_logits(t, attrs)}, attrs, False)


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    dz = softmax.gradient(t | {"Logits": own_logits(t, attrs)}, attrs, False)["Logits@GRAD"]
    return through_head(t, attrs, dz)
