"""Workloads and peers of linear-kl-divergence."""

from typing import Any

import numpy as np

from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal
from opcli.ops.kl_divergence.bench import torch_divergence


def heads(rng: Rng, rows: int, width: int, classes: int) -> tuple[Tensors, Attrs]:
    """The target is half as wide again."""
    tensors = {}
    for side, columns in (("", width), ("Target", 3 * width // 2)):
        tensors[f"{side}X"] = normal(rng, rows, columns)
        tensors[f"{side}W"] = normal(rng, classes, columns) * np.float32(columns**-0.5)
    return tensors, {}


WORKLOADS = (Workload("wide", heads, {"rows": 512, "width": 256, "classes": 32_000}),)


def random(rng: Rng, entries: int) -> Workload:
    classes = between(rng, 100, 50_000)
    return Workload(
        "heads", heads, {"rows": -(-entries // (2 * classes)), "width": between(rng, 8, 1024), "classes": classes}
    )


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    def logits(side: str) -> Any:
        bias = t[f"{side}Bias"][:, 0] if f"{side}Bias" in t else None
        z = torch.nn.functional.linear(t[f"{side}X"], t[f"{side}W"], bias)
        return z.float() if z.itemsize == 2 else z

    is_unchanged = attrs["target_logit_scale"] == 1 and not attrs["target_softcap"]
    return (
        Peer(lambda: torch_divergence(torch, logits(""), logits("Target")))
        if is_plain(t, attrs) and is_unchanged
        else None
    )
