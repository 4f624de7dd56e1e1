"""hierarchical-top-k in plain float64 NumPy: every class is scored."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors


def class_paths(t: Tensors, attrs: Attrs) -> tuple[Array, Array]:
    """Each class's nodes, with −1 past its path's end, and its bits."""
    if "ClassPathTable" in t:
        return t["ClassPathTable"], t["ClassPathCode"]
    count = attrs["num_classes"]
    positions = np.arange(count, 2 * count)[:, None] >> np.arange((count - 1).bit_length())
    return (positions >> 1) - 1, positions & 1


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    nodes, bits = class_paths(t, attrs)
    z = (t["X"] @ t["W"].T + (t["Bias"].T if "Bias" in t else 0)).clip(-40, 40)
    steps = np.logaddexp(0, np.where(bits == 1, -z[:, nodes], z[:, nodes]))
    losses = np.where(nodes >= 0, steps, 0).sum(2)
    classes = np.argsort(losses, 1, kind="stable")[:, : attrs["k"]]
    logs = -np.take_along_axis(losses, classes, 1)
    return {"LogProbabilities": logs, "Classes": np.where(np.isnan(logs), -1, classes)}
