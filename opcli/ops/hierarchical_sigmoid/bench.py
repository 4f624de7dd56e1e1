"""Workloads and peers of hierarchical-sigmoid. The peers get their paths ready-made, which favours them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opcli.host import Array
from opcli.ops.case import MOST_TABLE, Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal, on_device, zipf
from opcli.ops.hierarchical_sigmoid.reference import paths


def model(skewed: bool) -> Callable[..., tuple[Tensors, Attrs]]:
    def build(rng: Rng, rows: int, width: int, classes: int) -> tuple[Tensors, Attrs]:
        tensors = {
            "X": normal(rng, rows, width),
            "W": normal(rng, classes - 1, width) * np.float32(width**-0.5),
            "Bias": normal(rng, classes - 1, 1),
            "Label": zipf(rng, classes, rows, 1) if skewed else rng.integers(0, classes, (rows, 1)),
        }
        return tensors, {"num_classes": classes}

    return build


WORKLOADS = (
    Workload("wide", model(False), {"rows": 8000, "width": 512, "classes": 30_000}),
    Workload("narrow", model(False), {"rows": 200_000, "width": 10, "classes": 5000}),
    Workload("skewed", model(True), {"rows": 40_000, "width": 100, "classes": 200_000}),
    Workload("half", model(False), {"rows": 30_000, "width": 192, "classes": 60_000}, "float16"),
    Workload("small", model(False), {"rows": 64, "width": 64, "classes": 2000}),
)


def random(rng: Rng, entries: int) -> Workload:
    width = between(rng, 2, 1500)
    classes = between(rng, 4, min(MOST_TABLE // width, 200_000))
    rows = -(-entries // (width * classes.bit_length()))
    skewed = bool(rng.integers(2))
    return Workload("skewed" if skewed else "even", model(skewed), {"rows": rows, "width": width, "classes": classes})


def _steps(t: Tensors, attrs: Attrs, dtype: Any) -> tuple[Array, Array, Array]:
    """For each step [N, L]: a row of W, 1 if it exists, and the sign that z takes in its loss."""
    nodes, bits = paths(t, attrs)
    return nodes.clip(0), (nodes >= 0).astype(dtype), np.where(bits == 1, -1, 1).astype(dtype)


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    if not is_plain(t, attrs):
        return None
    x = t["X"]
    w = t["W"]
    nodes, live, sign = _steps(t, attrs, x.dtype)

    def forward() -> Array:
        z = (w[nodes] @ x[:, :, None])[:, :, 0] + (t["Bias"][nodes, 0] if "Bias" in t else 0)
        return (np.logaddexp(0, sign * z.clip(-40, 40)) * live).sum(1, keepdims=True)

    return Peer(forward)  # NumPy has no quick way to add rows into a table, so its gradient would be no peer


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    if not is_plain(t, attrs):
        return None
    x = t["X"]
    functional = torch.nn.functional
    indices = {name: value.cpu().numpy() for name, value in t.items() if not value.is_floating_point()}
    nodes, live, sign = (on_device(torch, array, x) for array in _steps(indices, attrs, np.float64))

    def loss(z: Any) -> Any:
        z = z + functional.embedding(nodes, t["Bias"])[:, :, 0] if "Bias" in t else z
        return (functional.softplus(sign * z.clip(-40, 40)) * live).sum(1, keepdim=True)

    def by_product() -> Any:
        return loss(torch.einsum("nld,nd->nl", functional.embedding(nodes, t["W"]), x))

    return Peer(lambda: loss((functional.embedding(nodes, t["W"]) * x[:, None]).sum(2)), other=by_product)
