"""Workloads and peers of sampled-softmax-loss. The peer gets its samples and Q ready-made, which favours it."""

from typing import Any

import numpy as np

from opcli.ops.case import MOST_TABLE, Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal, on_device, zipf
from opcli.ops.sample_logits.bench import drawn_beforehand
from opcli.ops.softmax_cross_entropy.bench import torch_loss


def model(rng: Rng, rows: int, width: int, classes: int, samples: int) -> tuple[Tensors, Attrs]:
    tensors = {"X": normal(rng, rows, width), "W": normal(rng, classes, width), "Bias": normal(rng, classes, 1)}
    tensors["W"] *= np.float32(width**-0.5)
    return tensors | {"Labels": zipf(rng, classes, rows, 1)}, {"num_samples": min(samples, classes), "seed": 7}


WORKLOADS = (
    Workload("wide", model, {"rows": 2048, "width": 256, "classes": 100_000, "samples": 4096}),
    Workload("narrow", model, {"rows": 100_000, "width": 16, "classes": 50_000, "samples": 64}),
)


def random(rng: Rng, entries: int) -> Workload:
    width = between(rng, 8, 512)
    samples = between(rng, 5, 2000)
    classes = between(rng, 2 * samples, MOST_TABLE // width)
    sizes = {"rows": -(-entries // (samples + width)), "width": width, "classes": classes, "samples": samples}
    return Workload("drawn", model, sizes)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    if not is_plain(t, attrs):
        return None
    x = t["X"]
    labels = t["Labels"]
    true = labels.numel()
    ready = drawn_beforehand(labels.cpu().numpy(), len(t["W"]), attrs, np.float64)
    listed, log_q, label_log_q = (on_device(torch, array, x) for array in ready)
    columns = torch.arange(labels.shape[1], device=x.device).expand(len(x), -1)

    def forward() -> Any:
        ids = torch.cat([labels.flatten(), listed])  # one gather, so that the gradient has one dense table to fill
        rows = t["W"].index_select(0, ids)
        shift = -torch.cat([label_log_q.flatten(), log_q])
        shift = shift + t["Bias"].index_select(0, ids)[:, 0] if "Bias" in t else shift
        at_labels = (rows[:true].view(*labels.shape, -1) * x[:, None]).sum(2) + shift[:true].view(labels.shape)
        negatives = torch.addmm(shift[true:], x, rows[true:].T)
        if attrs["remove_accidental_hits"]:
            negatives.masked_fill_((labels[:, :, None] == listed).any(1), -1e20)
        return torch_loss(torch, torch.cat([at_labels, negatives], 1), columns)

    return Peer(forward)
