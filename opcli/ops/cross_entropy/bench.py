"""Workloads and peers of cross-entropy."""

from typing import Any

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, is_plain


def probabilities(rng: Rng, rows: int, classes: int) -> tuple[Tensors, Attrs]:
    x = rng.random((rows, classes), np.float32) + np.float32(0.05)
    x /= x.sum(1, keepdims=True)
    return {"X": x, "Label": rng.integers(0, classes, (rows, 1))}, {}


WORKLOADS = (
    Workload("wide", probabilities, {"rows": 60_000, "classes": 1000}),
    Workload("narrow", probabilities, {"rows": 3_000_000, "classes": 10}),
)


def random(rng: Rng, entries: int) -> Workload:
    classes = between(rng, 2, 50_000)
    return Workload("hard", probabilities, {"rows": -(-entries // classes), "classes": classes})


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    x = t["X"]
    at = np.arange(len(x))[:, None], t["Label"]

    def gradient() -> list[Array]:
        dx = np.zeros(x.shape, x.dtype)
        dx[at] = -t["Y@GRAD"] / x[at]
        return [dx]

    return Peer(lambda: -np.log(x[at]), gradient) if is_plain(t, attrs) else None


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    return Peer(lambda: -torch.log(torch.gather(t["X"], 1, t["Label"]))) if is_plain(t, attrs) else None
