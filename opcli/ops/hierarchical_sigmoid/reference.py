"""hierarchical-sigmoid in plain float64 NumPy."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import row_sparse


def paths(t: Tensors, attrs: Attrs) -> tuple[Array, Array]:
    if "PathTable" in t:
        return t["PathTable"], t["PathCode"]
    if "ClassPathTable" in t:
        return t["ClassPathTable"][t["Label"][:, 0]], t["ClassPathCode"][t["Label"][:, 0]]
    # The default tree is a heap: position p has the parent p // 2, and class c sits at c + num_classes.
    position = t["Label"][:, 0] + attrs["num_classes"]
    nodes = []
    bits = []
    for _ in range(int(attrs["num_classes"] - 1).bit_length()):
        position, bit = np.divmod(position, 2)
        nodes.append(position - 1)
        bits.append(bit)
    return np.stack(nodes, 1), np.stack(bits, 1)


def _steps(t: Tensors, attrs: Attrs) -> tuple[Array, Array, Array, Array, Array]:
    """The mask [N, L] of the steps that exist; and for each of them its row, node, sign and unclipped z."""
    nodes, bits = paths(t, attrs)
    live = nodes >= 0
    row = np.nonzero(live)[0]
    node = nodes[live]
    z = (t["W"][node] * t["X"][row]).sum(1) + (t["Bias"][node, 0] if "Bias" in t else 0)
    return live, row, node, 1 - 2 * bits[live], z


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    live, _, _, sign, z = _steps(t, attrs)
    pre_out, losses = np.full((2, *live.shape), np.log(2) if compat else 0.0)
    pre_out[live] = np.logaddexp(0, z.clip(-40, 40))
    losses[live] = np.logaddexp(0, sign * z.clip(-40, 40))
    return {"Out": losses.sum(1, keepdims=True), "PreOut": pre_out}


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    _, row, node, sign, z = _steps(t, attrs)
    dz = t["Out@GRAD"][row, 0] * sign / (1 + np.exp(-sign * z.clip(-40, 40)))
    dz = np.where((np.abs(z) > 40) & (not compat), 0, dz)[:, None]
    dx = np.zeros_like(t["X"])
    dw = np.zeros_like(t["W"])
    dbias = np.zeros((len(t["W"]), 1))
    np.add.at(dx, row, dz * t["W"][node])
    np.add.at(dw, node, dz * t["X"][row])
    np.add.at(dbias, node, dz)
    results = {"X@GRAD": dx} | (row_sparse("W@GRAD", dw, node) if attrs["is_sparse"] else {"W@GRAD": dw})
    return results | ({"Bias@GRAD": dbias} if "Bias" in t else {})
