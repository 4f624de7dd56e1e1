"""Workloads and peers of sequence-pool."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, normal, offsets
from opcli.ops.sequence_pool import POWERS


def sequences(pooltype: str, longest: float = 0) -> Callable[..., tuple[Tensors, Attrs]]:
    """Geometric lengths, after one sequence that holds the share `longest` of all rows."""

    def build(rng: Rng, rows: int, width: int, length: int) -> tuple[Tensors, Attrs]:
        lengths = np.append(int(rows * longest), rng.geometric(1 / length, 2 * rows // length + 1))
        cuts = np.unique(np.append(offsets(lengths).clip(max=rows), rows))
        return {"X": normal(rng, rows, width), "X@LOD0": cuts}, {"pooltype": pooltype}

    return build


WORKLOADS = (
    Workload("wide", sequences("SUM"), {"rows": 250_000, "width": 256, "length": 30}),
    Workload("narrow", sequences("AVERAGE"), {"rows": 8_000_000, "width": 6, "length": 8}),
    Workload("skewed", sequences("SQRT", 0.75), {"rows": 600_000, "width": 96, "length": 15}),
    Workload("max", sequences("MAX"), {"rows": 400_000, "width": 100, "length": 40}),
)


def _offsets(t: dict[str, Any]) -> Any:
    return t[f"X@LOD{sum(name.startswith('X@LOD') for name in t) - 1}"]


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    x, cuts, pooltype = t["X"], _offsets(t), attrs["pooltype"]
    lengths = np.diff(cuts)
    if not lengths.all() or pooltype in ("FIRST", "LAST"):  # reduceat knows no empty sequence
        return None
    if pooltype == "MAX":
        return Peer(lambda: np.maximum.reduceat(x, cuts[:-1]))
    scale = (lengths ** -POWERS[pooltype]).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))

    def gradient() -> list[Array]:
        return [np.repeat(t["Out@GRAD"] * scale, lengths, 0)]

    return Peer(lambda: np.add.reduceat(x, cuts[:-1]) * scale, gradient)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer:
    x, cuts, pooltype = t["X"], _offsets(t), attrs["pooltype"]
    rows, lengths = torch.arange(len(x), device=x.device), cuts.diff()[:, None]
    chosen, has_empty = (cuts[:-1] if pooltype == "FIRST" else cuts[1:] - 1).clip(0, len(x) - 1), not lengths.all()
    scale, mode = lengths.clip(1).to(x.dtype).rsqrt(), {"MAX": "max", "AVERAGE": "mean"}.get(pooltype, "sum")

    def forward() -> Any:
        if pooltype in ("FIRST", "LAST"):
            out = x.reshape(len(x), -1).index_select(0, chosen)
        else:  # of PyTorch's ways to pool, embedding_bag is the quickest
            out = torch.nn.functional.embedding_bag(
                rows, x.reshape(len(x), -1), cuts, mode=mode, include_last_offset=True
            )
        out = out * scale if pooltype == "SQRT" else out
        return (out.masked_fill(lengths == 0, attrs["pad_value"]) if has_empty else out).reshape(-1, *x.shape[1:])

    return Peer(forward)
