"""Conformance cases of embedding-pool."""

from collections.abc import Iterator

import numpy as np

from opcli.host import Array
from opcli.ops.case import (
    ANY_SIZE,
    BEYOND_16_BITS,
    Case,
    Refusal,
    Rng,
    Sizes,
    Space,
    Tensors,
    changed,
    indices,
    lengths,
    offsets,
)
from opcli.ops.sequence_pool.cases import POOLTYPES


def _batch(rng: Rng, counts: list[int] | Array, height: int, width: int, weights: bool = False) -> Tensors:
    ids = indices(rng, height, int(np.sum(counts)), 1)
    tensors: Tensors = {"Ids": ids, "Ids@LOD0": offsets(counts), "W": rng.normal(size=(height, width))}
    return tensors | ({"Weights": rng.normal(size=(len(ids), 1))} if weights else {})


def cases(rng: Rng) -> Iterator[Case]:
    for pooltype in POOLTYPES:
        name = pooltype.lower()
        attrs = {"pooltype": pooltype}
        yield Case(f"{name}-empty-sequences", _batch(rng, [0, 3, 0, 1, 8, 0], 9, 5), {**attrs, "pad_value": 2.5})
        padded = changed(_batch(rng, [4, 2, 6], 5, 3), "Ids", [0, 3, 4, 5, 9], 2)
        yield Case(f"{name}-padding-idx", padded, {**attrs, "padding_idx": 2, "is_sparse": pooltype in ("SUM", "MAX")})
        yield Case(f"{name}-wide", _batch(rng, [3, 1, 6], 7, 300), attrs)
        yield Case(f"{name}-long", _batch(rng, [33, 257, 0, 2100], 40, 3), attrs)
    total = {"pooltype": "SUM"}
    yield Case("sum-weights", _batch(rng, [5, 0, 7], 6, 19, True), total)
    yield Case("sum-weights-long-sparse", _batch(rng, [700, 2], 50, 2, True), total | {"is_sparse": True})
    yield Case(
        "sum-negative-padding", changed(_batch(rng, [3, 2], 4, 2), "Ids", [1, 4], -1), total | {"padding_idx": -1}
    )
    yield Case("normalized", _batch(rng, [3, 0, 5], 6, 7), {"normalize": True}, extension=True)
    bags = {"Ids": rng.integers(0, 9, (4, 3)), "W": rng.normal(size=(9, 5))}
    yield Case("bags", bags, total, extension=True)
    yield Case("sum-many-sequences", _batch(rng, rng.integers(0, 4, 1100), 3, 2), total)
    yield Case("sum-tall-table", changed(_batch(rng, [9, 4], BEYOND_16_BITS, 1), "Ids", 3, BEYOND_16_BITS - 1), total)
    yield Case("sum-no-rows", _batch(rng, [0, 0], 4, 3), total | {"is_sparse": True}, smooth=False)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    height = max(sizes["R"], sizes["T"] // 64)  # an honest float32 sum drifts if it adds one value very often
    return Case(form, _batch(rng, lengths(rng, sizes), height, sizes["D"], bool(form)), {"pooltype": "SUM"})


SPACE = Space(_sized, dict.fromkeys("BTDR", ANY_SIZE), ("weights",))


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, [2, 0, 3], 4, 2)
    for grad in (False, True):
        for pooltype in ("SUM", "MAX", "FIRST"):
            yield Refusal("Ids[3, 0] is 4, outside [0, 4)", changed(good, "Ids", 3, 4), {"pooltype": pooltype}, grad)
        yield Refusal("padding_idx=-1", changed(good, "Ids", 1, -1), {"is_sparse": True}, grad)
        yield Refusal("give padding_idx=3", changed(good, "Ids", 1, 3), {"padding_idx": -1}, grad)
    yield Refusal("weighs the terms of a sum", _batch(rng, [2], 4, 2, True), {"pooltype": "MAX"})
    yield Refusal("must cover all 5 rows", changed(good, "Ids@LOD0", 3, 6), {})
