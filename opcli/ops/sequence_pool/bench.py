"""Workloads and peers of sequence-pool."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opcli.host import Array, distinct
from opcli.ops.case import Attrs, Peer, Rng, Tensors, Workload, between, is_plain, normal, offsets, padding_mask
from opcli.ops.sequence_pool import ROOTS


def geometric(rng: Rng, rows: int, length: int, longest: float = 0) -> Array:
    """Offsets for geometric lengths, after one sequence that holds the share `longest` of all rows."""
    lengths = np.append(int(rows * longest), rng.geometric(1 / length, 2 * rows // length + 1))
    return distinct(np.append(offsets(lengths).clip(max=rows), rows))


def padded(rng: Rng, rows: int, width: int, length: int) -> tuple[Tensors, Attrs]:
    lead = -(-rows // length), length
    return {"X": normal(rng, *lead, width), "Mask": padding_mask(rng, *lead)[:, :, None]}, {"pooltype": "AVERAGE"}


def sequences(pooltype: str, longest: float = 0) -> Callable[..., tuple[Tensors, Attrs]]:
    def build(rng: Rng, rows: int, width: int, length: int) -> tuple[Tensors, Attrs]:
        cuts = geometric(rng, rows, length, longest)
        return {"X": normal(rng, rows, width), "X@LOD0": cuts}, {"pooltype": pooltype}

    return build


WORKLOADS = (
    Workload("wide", sequences("SUM"), {"rows": 250_000, "width": 256, "length": 30}),
    Workload("narrow", sequences("AVERAGE"), {"rows": 8_000_000, "width": 6, "length": 8}),
    Workload("skewed", sequences("SQRT", 0.75), {"rows": 600_000, "width": 96, "length": 15}),
    Workload("max", sequences("MAX"), {"rows": 400_000, "width": 100, "length": 40}),
    Workload("half", sequences("SUM"), {"rows": 500_000, "width": 192, "length": 25}, "float16"),
    Workload("padded", padded, {"rows": 96_000, "width": 768, "length": 200}, "bfloat16"),
    Workload("small", sequences("SUM"), {"rows": 1000, "width": 48, "length": 15}),
)


def random(rng: Rng, entries: int) -> Workload:
    width = between(rng, 2, 1500)
    kind = str(rng.choice(["sum", "average", "max", "padded"]))
    sizes = {"rows": -(-entries // width), "width": width, "length": between(rng, 1, 300)}
    return Workload(kind, padded if kind == "padded" else sequences(kind.upper()), sizes)


def with_numpy(t: Tensors, attrs: Attrs) -> Peer | None:
    if not is_plain(t, attrs):
        return None
    x = t["X"]
    cuts = t["X@LOD0"]
    pooltype = attrs["pooltype"]
    lengths = np.diff(cuts)
    if not lengths.all() or pooltype in ("FIRST", "LAST"):  # reduceat knows no empty sequence
        return None
    if pooltype == "MAX":
        return Peer(lambda: np.maximum.reduceat(x, cuts[:-1]))
    scale = (lengths ** (-ROOTS[pooltype] / 2)).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))

    def gradient() -> list[Array]:
        return [np.repeat(t["Out@GRAD"] * scale, lengths, 0)]

    return Peer(lambda: np.add.reduceat(x, cuts[:-1]) * scale, gradient)


def _masked_mean(torch: Any, x: Any, mask: Any) -> Peer:
    def by_product() -> Any:
        return torch.bmm(mask.transpose(1, 2).to(x.dtype), x)[:, 0] / mask.sum(1)

    return Peer(lambda: (x * mask.to(x.dtype)).sum(1) / mask.sum(1), other=by_product)


def with_torch(torch: Any, t: dict[str, Any], attrs: Attrs) -> Peer | None:
    if attrs["normalize"]:
        return None
    if not is_plain(t, attrs):
        is_mean = attrs["pooltype"] == "AVERAGE" and t["X"].ndim == t["Mask"].ndim == 3 and t["Mask"].any(1).all()
        return _masked_mean(torch, t["X"], t["Mask"]) if is_mean else None
    x = t["X"]
    cuts = t["X@LOD0"]
    pooltype = attrs["pooltype"]
    rows = torch.arange(len(x), device=x.device)
    lengths = cuts.diff()[:, None]
    chosen = (cuts[:-1] if pooltype == "FIRST" else cuts[1:] - 1).clip(0, len(x) - 1)
    has_empty = not lengths.all()
    scale = lengths.clip(1).to(x.dtype).rsqrt()
    mode = {"MAX": "max", "AVERAGE": "mean"}.get(pooltype, "sum")

    def forward() -> Any:
        if pooltype in ("FIRST", "LAST"):
            out = x.reshape(len(x), -1).index_select(0, chosen)
        else:  # of PyTorch's ways to pool, embedding_bag is the quickest
            out = torch.nn.functional.embedding_bag(
                rows, x.reshape(len(x), -1), cuts, mode=mode, include_last_offset=True
            )
        out = out * scale if pooltype == "SQRT" else out
        return (out.masked_fill(lengths == 0, attrs["pad_value"]) if has_empty else out).reshape(-1, *x.shape[1:])

    def by_index() -> Any:  # on a GPU, embedding_bag walks a long sequence with a few threads
        flat = x.reshape(len(x), -1)
        out = flat.new_zeros(len(lengths), flat.shape[1]).index_add(0, owners, flat)
        return (out * scale ** ROOTS[pooltype] if ROOTS[pooltype] else out).reshape(-1, *x.shape[1:])

    owners = torch.repeat_interleave(lengths[:, 0])
    adds = pooltype in ROOTS and not has_empty and x.element_size() > 2
    return Peer(forward, compiles=False, other=by_index if adds else None)
