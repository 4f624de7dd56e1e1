"""Workloads and peers of embedding-pool."""

from collections.abc import Callable
from typing import Any

from opcli.ops.case import MOST_TABLE, Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal, zipf
from opcli.ops.sequence_pool.bench import geometric

MODES = {"SUM": "sum", "AVERAGE": "mean", "MAX": "max"}


def bags(pooltype: str, is_sparse: bool) -> Callable[..., tuple[Tensors, Attrs]]:
    def build(rng: Rng, rows: int, width: int, classes: int, length: int) -> tuple[Tensors, Attrs]:
        ids = rng.permutation(classes)[zipf(rng, classes, rows, 1)]
        tensors = {"Ids": ids, "Ids@LOD0": geometric(rng, rows, length), "W": normal(rng, classes, width)}
        return tensors, {"pooltype": pooltype, "is_sparse": is_sparse}

    return build


WORKLOADS = (
    Workload("wide", bags("AVERAGE", False), {"rows": 400_000, "width": 200, "classes": 200_000, "length": 20}),
    Workload("narrow", bags("SUM", True), {"rows": 1_500_000, "width": 24, "classes": 2_000_000, "length": 6}),
)


def random(rng: Rng, entries: int) -> Workload:
    width = between(rng, 2, 1500)
    classes = between(rng, 1000, MOST_TABLE // width)
    sizes = {"rows": -(-entries // width), "width": width, "classes": classes, "length": between(rng, 1, 300)}
    pooltype = str(rng.choice(["SUM", "AVERAGE"]))
    return Workload(pooltype.lower(), bags(pooltype, bool(rng.integers(2))), sizes)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    if not is_plain(t, attrs) or attrs["pooltype"] not in MODES or attrs["pad_value"]:
        return None

    def forward() -> Any:
        return torch.nn.functional.embedding_bag(
            t["Ids"][:, 0],
            t["W"],
            t["Ids@LOD0"],
            mode=MODES[attrs["pooltype"]],
            sparse=attrs["is_sparse"] and attrs["pooltype"] != "MAX",
            per_sample_weights=t["Weights"][:, 0] if "Weights" in t else None,
            include_last_offset=True,
        )

    return Peer(forward, compiles=False)
