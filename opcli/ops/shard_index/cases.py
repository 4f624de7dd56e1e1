"""Conformance cases of shard-index."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, Attrs, Case, Refusal, Rng, Sizes, Space, Tensors, changed, indices, offsets, size


def _shards(index_num: int, nshards: int, shard_id: int) -> Attrs:
    return {"index_num": index_num, "nshards": nshards, "shard_id": shard_id}


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("even", {"X": rng.permutation(40)[:, None]}, _shards(40, 4, 1))
    uneven = {"X": rng.permutation(23).astype(np.int32)[:, None], "X@LOD0": offsets([4, 0, 19])}
    yield Case("short-last-shard-int32-lod", uneven, {**_shards(23, 4, 3), "ignore_value": -7})
    yield Case("empty-shard", {"X": np.arange(5)[:, None]}, _shards(5, 4, 3))
    yield Case("three-axes", {"X": rng.integers(0, 9, (5, 7, 3))}, _shards(9, 2, 0), extension=True)
    yield Case("many-rows", {"X": rng.integers(0, 300_000, (4099, 1))}, _shards(300_000, 3, 2))
    edges = 3 * (2**24 + 1) + np.arange(-3, 3)
    yield Case("beyond-24-bits", {"X": edges.astype(np.int32)[:, None]}, _shards(5 * (2**24 + 1), 5, 3))
    yield Case("beyond-32-bits", {"X": rng.integers(0, 2**62, (37, 1))}, _shards(2**62 + 1, 3, 1))
    yield Case("no-rows", {"X": np.zeros((0, 1), np.int64)}, _shards(4, 2, 0))


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    count = size(rng, 2**31 - 1, sizes["nshards"] + 2) // sizes["nshards"] * sizes["nshards"] + int(rng.integers(-1, 1))
    attrs = _shards(count, sizes["nshards"], int(rng.integers(sizes["nshards"])))
    each = -(-count // sizes["nshards"])
    near_the_shard = each * attrs["shard_id"] + indices(rng, each + 2, sizes["N"], 1) - 1
    x = np.where(np.arange(sizes["N"])[::-1, None] % 3 == 2, indices(rng, count, sizes["N"], 1), near_the_shard)
    return Case(form, {"X": x.clip(0, count - 1).astype(form or np.int64)}, attrs)


SPACE = Space(_sized, {"N": ANY_SIZE, "nshards": range(1, 1100)}, ("int32",))


def paddle_runs(tensors: Tensors, attrs: Attrs, grad: bool) -> bool:
    """It works out a shard's size in int32."""
    return len(tensors["X"]) > 0 and attrs["index_num"] + attrs["nshards"] <= 2**31


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = {"X": rng.integers(0, 9, (71, 1))}
    yield Refusal("X[70, 0] is 9, outside [0, 9)", changed(good, "X", 70, 9), _shards(9, 2, 0))
    yield Refusal("X[3, 0] is -1", changed(good, "X", 3, -1), _shards(9, 2, 0))
    yield Refusal("shard_id is 2", good, _shards(9, 2, 2))
    yield Refusal("must be at least 1", good, _shards(9, 0, 0))
    yield Refusal("must be a whole number", good, _shards(9, 2, 0) | {"index_num": 2.5})
    yield Refusal("needs the attribute nshards", good, {"index_num": 9, "shard_id": 0})
    yield Refusal("does not fit", {"X": good["X"].astype(np.int32)}, _shards(9, 2, 0) | {"ignore_value": 2**31})
