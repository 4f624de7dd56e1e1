"""Workloads and peers of shard-index."""

from typing import Any

import numpy as np

from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between


def indices(rng: Rng, rows: int, classes: int) -> tuple[Tensors, Attrs]:
    return {"X": rng.integers(0, classes, (rows, 1))}, {"index_num": classes, "nshards": 7, "shard_id": 2}


WORKLOADS = (
    Workload("column", indices, {"rows": 12_000_000, "classes": 3_000_000}),
    Workload("small", indices, {"rows": 2000, "classes": 50_000}),
)


def random(rng: Rng, entries: int) -> Workload:
    return Workload("column", indices, {"rows": entries // 4 + 1, "classes": between(rng, 100, 10**9)})


def _peer(where: Any, t: dict[str, Any], attrs: Attrs) -> Peer:
    size = -(-attrs["index_num"] // attrs["nshards"])

    def forward() -> Any:  # a subtraction and two comparisons beat the formula's division
        within = t["X"] - attrs["shard_id"] * size
        return where((within >= 0) & (within < size), within, attrs["ignore_value"])

    return Peer(forward)


def with_numpy(t: Tensors, attrs: Attrs) -> Peer:
    return _peer(np.where, t, attrs)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer:
    return _peer(torch.where, t, attrs)
