"""softmax-cross-entropy in plain float64 NumPy."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors


def _log_softmax(logits: Array) -> Array:
    shifted = logits - np.nan_to_num(logits.max(1, keepdims=True, initial=-np.inf), posinf=0)
    return shifted - np.logaddexp.reduce(shifted, 1, keepdims=True)


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return {"Loss": -np.take_along_axis(_log_softmax(t["Logits"]), t["Label"], 1).mean(1, keepdims=True)}


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    log_p, target = _log_softmax(t["Logits"]), np.zeros_like(t["Logits"])
    np.add.at(target, (np.arange(len(target))[:, None], t["Label"]), 1)
    target /= t["Label"].shape[1]
    return {"Logits@GRAD": t["Loss@GRAD"] * np.where(target == 1, np.expm1(log_p), np.exp(log_p) - target)}
