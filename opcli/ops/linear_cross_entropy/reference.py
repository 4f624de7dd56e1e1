"""linear-cross-entropy in plain float64 NumPy: the logits in full, and then softmax-cross-entropy's reference."""

from opcli.ops.case import Attrs, Tensors
from opcli.ops.softmax_cross_entropy import reference as softmax


def _with_logits(t: Tensors) -> Tensors:
    return t | {"Logits": t["X"] @ t["W"].T + (t["Bias"].T if "Bias" in t else 0)}


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return softmax.forward(_with_logits(t), attrs, compat)


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    dz = softmax.gradient(_with_logits(t), attrs, compat)["Logits@GRAD"]
    return {"X@GRAD": dz @ t["W"], "W@GRAD": dz.T @ t["X"]} | ({"Bias@GRAD": dz.sum(0)[:, None]} if "Bias" in t else {})
