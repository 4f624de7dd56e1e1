"""Conformance cases of shard-index."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import Attrs, Case, Rng, offsets


def cases(rng: Rng) -> Iterator[Case]:
    def shards(index_num: int, nshards: int, shard_id: int) -> Attrs:
        return {"index_num": index_num, "nshards": nshards, "shard_id": shard_id}

    yield Case("even", {"X": rng.permutation(40)[:, None]}, shards(40, 4, 1))
    uneven = {"X": rng.permutation(23).astype(np.int32)[:, None], "X@LOD0": offsets([4, 0, 19])}
    yield Case("short-last-shard-int32-lod", uneven, {**shards(23, 4, 3), "ignore_value": -7})
    yield Case("empty-shard", {"X": np.arange(5)}, shards(5, 4, 3))
    yield Case("three-axes", {"X": rng.integers(0, 9, (5, 7, 3))}, shards(9, 2, 0))
    yield Case("beyond-32-bits", {"X": rng.integers(0, 2**62, (37, 1))}, shards(2**62 + 1, 3, 1))
    yield Case("no-rows", {"X": np.zeros((0, 1), np.int64)}, shards(4, 2, 0))
