"""kl-divergence in plain float64 NumPy."""

import numpy as np

from opcli.ops.case import Attrs, Tensors
from opcli.ops.softmax_cross_entropy.reference import log_softmax


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    log_p = log_softmax(t["TargetLogits"])
    log_q = log_softmax(t["Logits"])
    loss = np.where(np.exp(log_p) == 0, 0, np.exp(log_p) * (log_p - log_q)).sum(1, keepdims=True)
    same = t["Logits"].argmax(1) == t["TargetLogits"].argmax(1) if log_p.size else np.zeros(len(loss), bool)
    return {"Loss": loss, "SameTop": (same[:, None] & ~np.isnan(loss)).astype(np.int64)}


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return {"Logits@GRAD": t["Loss@GRAD"] * (np.exp(log_softmax(t["Logits"])) - np.exp(log_softmax(t["TargetLogits"])))}
