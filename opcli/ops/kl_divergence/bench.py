"""Workloads and peers of kl-divergence."""

from typing import Any

import numpy as np

from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal


def logits(rng: Rng, rows: int, classes: int) -> tuple[Tensors, Attrs]:
    target = normal(rng, rows, classes)
    own = normal(rng, rows, classes)
    own *= np.float32(0.3)
    own += target
    return {"Logits": own, "TargetLogits": target}, {}


WORKLOADS = (
    Workload("wide", logits, {"rows": 1024, "classes": 50_000}),
    Workload("narrow", logits, {"rows": 500_000, "classes": 20}),
)


def random(rng: Rng, entries: int) -> Workload:
    classes = between(rng, 4, 200_000)
    return Workload("logits", logits, {"rows": -(-entries // (2 * classes)), "classes": classes})


def torch_divergence(torch: Any, own: Any, target: Any) -> Any:
    terms = torch.nn.functional.kl_div(own.log_softmax(-1), target.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1, keepdim=True)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    wide = torch.promote_types(t["Logits"].dtype, torch.float32)

    def forward() -> Any:
        return torch_divergence(torch, t["Logits"].to(wide), t["TargetLogits"].to(wide))

    return Peer(forward) if is_plain(t, attrs) else None
