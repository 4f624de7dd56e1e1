"""sampled-softmax-loss in plain float64 NumPy, as the chain of the two references that it fuses."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import row_sparse
from opcli.ops.sample_logits.reference import correct, sample
from opcli.ops.softmax_cross_entropy import reference as softmax

COLUMNS = {"ignore_index": -1}


def _sampled(t: Tensors, attrs: Attrs) -> tuple[Array, Array, Tensors]:
    """The classes in use, each sample's place among them, and the inputs of the softmax."""
    counts = t["Labels"] != attrs["ignore_index"]
    true = t["Labels"].shape[1]
    labels = np.where(counts, t["Labels"], t["Labels"].max(1, keepdims=True, where=counts, initial=0))
    samples, q = sample(labels, len(t["W"]), attrs)
    listed = sample(np.zeros((1, 0), np.int64), len(t["W"]), attrs)[0]
    used = np.union1d(labels, listed)
    place = np.searchsorted(used, samples)
    logits = t["X"] @ t["W"][used].T + (t["Bias"][used].T if "Bias" in t else 0)
    corrected = correct(np.take_along_axis(logits, place, 1), samples, q, labels, attrs)
    corrected[:, :true][~counts] = -np.inf
    return used, place, {"Logits": corrected, "Label": np.where(counts, np.arange(true), -1)}


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return softmax.forward(_sampled(t, attrs)[2], COLUMNS, False)


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    used, place, inner = _sampled(t, attrs)
    dz = np.zeros((len(place), len(used)))
    dw = np.zeros(t["W"].shape)
    dbias = np.zeros((len(t["W"]), 1))
    back = softmax.gradient(inner | {"Loss@GRAD": t["Loss@GRAD"]}, COLUMNS, False)["Logits@GRAD"]
    np.add.at(dz, (np.arange(len(dz))[:, None], place), back)
    dw[used] = dz.T @ t["X"]
    dbias[used, 0] = dz.sum(0)
    table = row_sparse("W@GRAD", dw, used if len(dz) else used[:0]) if attrs["is_sparse"] else {"W@GRAD": dw}
    return {"X@GRAD": dz @ t["W"][used], **table} | ({"Bias@GRAD": dbias} if "Bias" in t else {})
