"""Workloads and peers of sample-logits. The peers get their samples and Q ready-made, which favours them."""

from typing import Any

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, normal, on_device, zipf
from opcli.ops.sample_logits.reference import sample


def logits(rng: Rng, rows: int, classes: int, samples: int) -> tuple[Tensors, Attrs]:
    tensors = {"Logits": normal(rng, rows, classes), "Labels": zipf(rng, classes, rows, 1)}
    return tensors, {"num_samples": min(samples, classes), "seed": 7}


WORKLOADS = (
    Workload("wide", logits, {"rows": 2000, "classes": 32_000, "samples": 2000}),
    Workload("narrow", logits, {"rows": 100_000, "classes": 500, "samples": 20}),
)


def random(rng: Rng, entries: int) -> Workload:
    classes = between(rng, 200, 200_000)
    return Workload(
        "drawn", logits, {"rows": -(-entries // classes), "classes": classes, "samples": between(rng, 5, 200)}
    )


def drawn_beforehand(labels: Array, classes: int, attrs: Attrs, dtype: Any) -> tuple[Array, Array, Array]:
    """The list [S], its log Q [S], and the labels' log Q [N, NT]."""
    samples, q = sample(labels.reshape(1, -1), classes, attrs)
    log_q = np.log(q[0]).astype(dtype)
    return samples[0, labels.size :], log_q[labels.size :], log_q[: labels.size].reshape(labels.shape)


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    if "CustomizedSamples" in t:
        return None
    x = t["Logits"]
    labels = t["Labels"]
    listed, log_q, label_log_q = drawn_beforehand(labels, x.shape[1], attrs, x.dtype)

    def forward() -> Array:
        negatives = x.take(listed, 1) - log_q
        if attrs["remove_accidental_hits"]:
            negatives[(labels[:, :, None] == listed).any(1)] = -1e20
        return np.hstack([np.take_along_axis(x, labels, 1) - label_log_q, negatives])

    def gradient() -> list[Array]:
        dx = np.zeros(x.shape, x.dtype)
        samples = np.hstack([labels, np.tile(listed, (len(x), 1))])
        np.add.at(
            dx.ravel(), (samples + np.arange(len(x))[:, None] * x.shape[1]).ravel(), t["SampledLogits@GRAD"].ravel()
        )
        return [dx]

    return Peer(forward, gradient)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    if "CustomizedSamples" in t:
        return None
    x = t["Logits"]
    labels = t["Labels"]
    ready = drawn_beforehand(labels.cpu().numpy(), x.shape[1], attrs, np.float64)
    listed, log_q, label_log_q = (on_device(torch, array, x) for array in ready)

    def forward() -> Any:
        shift = log_q.expand(len(x), -1)
        if attrs["remove_accidental_hits"]:
            shift = torch.where((labels[:, :, None] == listed).any(1), 1e20, shift)
        return x.gather(1, torch.cat([labels, listed.expand(len(x), -1)], 1)) - torch.cat([label_log_q, shift], 1)

    return Peer(forward)
