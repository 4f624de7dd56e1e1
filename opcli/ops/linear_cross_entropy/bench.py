"""Workloads and peers of linear-cross-entropy."""

from typing import Any

import numpy as np

from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal, zipf
from opcli.ops.softmax_cross_entropy.bench import torch_loss


def head(rng: Rng, rows: int, width: int, classes: int) -> tuple[Tensors, Attrs]:
    w = normal(rng, classes, width) * np.float32(width**-0.5)
    return {"X": normal(rng, rows, width), "W": w, "Label": zipf(rng, classes, rows, 1)}, {}


WORKLOADS = (
    Workload("wide", head, {"rows": 768, "width": 512, "classes": 32_000}),
    Workload("narrow", head, {"rows": 1536, "width": 48, "classes": 100_000}),
    Workload("half", head, {"rows": 512, "width": 1024, "classes": 32_000}, "bfloat16"),
)


def random(rng: Rng, entries: int) -> Workload:
    width = between(rng, 8, 1024)
    classes = between(rng, 100, 50_000)
    return Workload("head", head, {"rows": -(-entries // classes), "width": width, "classes": classes})


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    def forward() -> Any:
        logits = torch.nn.functional.linear(t["X"], t["W"], t["Bias"][:, 0] if "Bias" in t else None)
        return torch_loss(torch, logits, t["Label"])

    return Peer(forward) if is_plain(t, attrs) else None
