"""sampled-softmax-loss in plain float64 NumPy, as the chain of the two references that it fuses."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import row_sparse
from opcli.ops.sample_logits.reference import correct, sample
from opcli.ops.softmax_cross_entropy import reference as softmax


def _sampled(t: Tensors, attrs: Attrs) -> tuple[Array, Array, Tensors]:
    """The classes in use, each sample's place among them, and the inputs of the softmax."""
    samples, q = sample(t["Labels"], len(t["W"]), attrs)
    used, place = np.unique(samples, return_inverse=True)
    logits = t["X"] @ t["W"][used].T + (t["Bias"][used].T if "Bias" in t else 0)
    corrected = correct(np.take_along_axis(logits, place, 1), samples, q, t["Labels"], attrs)
    return used, place, {"Logits": corrected, "Label": np.tile(np.arange(t["Labels"].shape[1]), (len(samples), 1))}


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    return softmax.forward(_sampled(t, attrs)[2], {}, compat)


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    used, place, inner = _sampled(t, attrs)
    dz, dw, dbias = np.zeros((len(place), len(used))), np.zeros(t["W"].shape), np.zeros((len(t["W"]), 1))
    back = softmax.gradient(inner | {"Loss@GRAD": t["Loss@GRAD"]}, {}, compat)["Logits@GRAD"]
    np.add.at(dz, (np.arange(len(dz))[:, None], place), back)
    dw[used], dbias[used, 0] = dz.T @ t["X"], dz.sum(0)
    results = {"X@GRAD": dz @ t["W"][used]} | (row_sparse("W@GRAD", dw, used) if attrs["is_sparse"] else {"W@GRAD": dw})
    return results | ({"Bias@GRAD": dbias} if "Bias" in t else {})
