"""Workloads and peers of hierarchical-top-k."""

from typing import Any

import numpy as np

from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, normal, zipf

BEST = 5
PEER_DOES_MORE = True


def untrained(rng: Rng, rows: int, width: int, classes: int) -> tuple[Tensors, Attrs]:
    """Each z is standard normal."""
    w = normal(rng, classes - 1, width) * np.float32(width**-0.5)
    return {"X": normal(rng, rows, width), "W": w}, {"num_classes": classes, "k": BEST}


def trained(rng: Rng, rows: int, width: int, classes: int) -> tuple[Tensors, Attrs]:
    """Each node moves its two subtrees apart, and a row is its class's centre plus noise.

    The weights are the best for that data, node by node, so training would approach them.
    """
    apart = normal(rng, classes - 1, width) * np.float32(1.5 * width**-0.5)
    centres = np.zeros((2 * classes, width), np.float32)  # by position, where the root's is 1
    for level in range((classes - 1).bit_length()):
        at = np.arange(1 << level, min(2 << level, classes))
        centres[2 * at] = centres[at] - apart[at - 1]
        centres[2 * at + 1] = centres[at] + apart[at - 1]
    x = centres[classes + zipf(rng, classes, rows)] + normal(rng, rows, width)
    bias = -2 * np.einsum("nd,nd->n", apart, centres[1:classes])[:, None]
    return {"X": x, "W": 2 * apart, "Bias": bias}, {"num_classes": classes, "k": BEST}


SIZES = {"rows": 512, "width": 128, "classes": 50_000}
WORKLOADS = Workload("trained", trained, SIZES), Workload("untrained", untrained, SIZES)


def random(rng: Rng, entries: int) -> Workload:
    classes = between(rng, 10, 200_000)
    sizes = {"rows": -(-entries // classes), "width": between(rng, 8, 512), "classes": classes}
    return Workload("trained", trained, sizes) if rng.random() < 0.5 else Workload("untrained", untrained, sizes)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    """It scores every node of the default tree, and adds the logarithms up a level at a time."""
    if "ClassPathTable" in t or t["X"].ndim != 2:
        return None
    classes = attrs["num_classes"]

    def forward() -> Any:
        bias = t["Bias"][: classes - 1, 0] if "Bias" in t else None
        z = torch.nn.functional.linear(t["X"], t["W"][: classes - 1], bias).clamp(-40, 40)
        z = z.float() if z.itemsize == 2 else z
        of_1 = torch.nn.functional.logsigmoid(z)
        logs = torch.zeros_like(z[:, :1])
        leaves = []
        for level in range((classes - 1).bit_length()):
            nodes = slice((1 << level) - 1, min(2 << level, classes) - 1)
            leaves.append(logs[:, nodes.stop - nodes.start :])
            right = logs[:, : nodes.stop - nodes.start] + of_1[:, nodes]
            logs = torch.stack([right - z[:, nodes], right], 2).flatten(1)
        return torch.cat([*leaves, logs], 1).topk(attrs["k"]).values

    return Peer(forward, compiles=False)
