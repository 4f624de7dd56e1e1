"""Workloads and peers of softmax-cross-entropy."""

from typing import Any

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal, padding_mask, zipf


def logits(rng: Rng, rows: int, classes: int) -> tuple[Tensors, Attrs]:
    return {"Logits": normal(rng, rows, classes), "Label": zipf(rng, classes, rows, 1)}, {}


def documents(rng: Rng, rows: int, classes: int, length: int) -> tuple[Tensors, Attrs]:
    lead = -(-rows // length), length
    labels = np.where(padding_mask(rng, *lead), zipf(rng, classes, *lead), -100)
    return {"Logits": normal(rng, *lead, classes), "Label": labels[:, :, None]}, {"shift": True}


WORKLOADS = (
    Workload("wide", logits, {"rows": 2048, "classes": 50_000}),
    Workload("narrow", logits, {"rows": 1_000_000, "classes": 20}),
    Workload("padded", documents, {"rows": 1536, "classes": 65_000, "length": 192}, "bfloat16"),
    Workload("small", logits, {"rows": 64, "classes": 500}),
)


def random(rng: Rng, entries: int) -> Workload:
    classes = between(rng, 4, 200_000)
    return Workload("hard", logits, {"rows": -(-entries // classes), "classes": classes})


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    x = t["Logits"]
    at = np.arange(len(x))[:, None], t["Label"]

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

    return Peer(forward, gradient) if is_plain(t, attrs) and t["Label"].shape[1] == 1 else None


def torch_loss(torch: Any, x: Any, labels: Any) -> Any:
    if labels.shape[1] == 1:
        return torch.nn.functional.cross_entropy(x, labels[:, 0], reduction="none")[:, None]
    return -x.log_softmax(1).gather(1, labels).mean(1, keepdim=True)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    x = t["Logits"]
    labels = t["Label"]
    if is_plain(t, attrs):
        return Peer(lambda: torch_loss(torch, x, labels))
    if (
        attrs["soft_label"]
        or attrs["label_smoothing"]
        or "LossMask" in t
        or "Mask" in t
        or "Logits@LOD0" in t
        or labels.shape[-1] != 1
        or attrs["ignore_index"] != -100
    ):
        return None

    def forward() -> Any:
        targets = torch.nn.functional.pad(labels[..., 1:, :], (0, 0, 0, 1), value=-100) if attrs["shift"] else labels
        return torch_loss(torch, x.flatten(0, -2), targets.reshape(-1, 1)).view(labels.shape)

    return Peer(forward)
