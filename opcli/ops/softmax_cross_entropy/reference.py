"""softmax-cross-entropy in plain float64 NumPy."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors


def log_softmax(logits: Array) -> Array:
    """The largest term is left out of the sum, so that a confident row keeps its digits."""
    if logits.size == 0:
        return logits
    shifted = logits - logits.max(1, keepdims=True)
    others = np.exp(shifted)
    others[np.arange(len(logits)), logits.argmax(1)] -= 1
    return shifted - np.log1p(others.sum(1, keepdims=True))


def _weights(t: Tensors, attrs: Attrs) -> Array:
    """The weight of each class in each row."""
    weights = t["Label"]
    if not attrs.get("soft_label"):
        weights = np.zeros_like(t["Logits"])
        counts = t["Label"] != attrs["ignore_index"]
        np.add.at(weights, (np.nonzero(counts)[0], t["Label"][counts]), 1)
        weights /= counts.sum(1, keepdims=True)
    smoothing = attrs.get("label_smoothing", 0)
    return (1 - smoothing) * weights + smoothing / max(weights.shape[1], 1)


def _logits(t: Tensors, compat: bool) -> Array:
    logits = t["Logits"]
    return np.maximum(logits - logits.max(1, keepdims=True, initial=-np.inf), -64) if compat else logits


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    weights = _weights(t, attrs)
    return {"Loss": -np.where(weights == 0, 0, weights * log_softmax(_logits(t, compat))).sum(1, keepdims=True)}


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    log_p = log_softmax(_logits(t, compat))
    weights = _weights(t, attrs)
    mass = weights.sum(1, keepdims=True) if attrs.get("soft_label") and not compat else 1
    slopes = np.where(weights == mass, np.expm1(log_p) * mass, np.exp(log_p) * mass - weights)
    return {"Logits@GRAD": t["Loss@GRAD"] * slopes}
