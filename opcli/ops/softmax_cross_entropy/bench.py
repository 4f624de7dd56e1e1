"""Workloads and peers of softmax-cross-entropy."""

from typing import Any

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, normal, zipf


def logits(rng: Rng, rows: int, classes: int) -> tuple[Tensors, Attrs]:
    return {"Logits": normal(rng, rows, classes), "Label": zipf(rng, classes, rows, 1)}, {}


WORKLOADS = (
    Workload("wide", logits, {"rows": 2048, "classes": 50_000}),
    Workload("narrow", logits, {"rows": 1_000_000, "classes": 20}),
)


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    x, at = t["Logits"], (np.arange(len(t["Logits"]))[:, None], t["Label"])

    def exponentials() -> tuple[Array, Array, Array]:
        top = x.max(1, keepdims=True)
        terms = x - top
        return top, np.exp(terms, out=terms), terms.sum(1, keepdims=True)

    def forward() -> Array:
        top, _, sums = exponentials()
        return top + np.log(sums) - x[at]

    def gradient() -> list[Array]:
        _, dx, sums = exponentials()
        dx *= t["Loss@GRAD"] / sums
        dx[at] -= t["Loss@GRAD"]
        return [dx]

    return Peer(forward, gradient) if t["Label"].shape[1] == 1 else None


def torch_loss(torch: Any, x: Any, labels: Any) -> Any:
    if labels.shape[1] == 1:
        return torch.nn.functional.cross_entropy(x, labels[:, 0], reduction="none")[:, None]
    return -x.log_softmax(1).gather(1, labels).mean(1, keepdim=True)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer:
    return Peer(lambda: torch_loss(torch, t["Logits"], t["Label"]))
