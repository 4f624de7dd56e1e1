"""Bad arguments, indices and offsets, whatever the operator."""

import re

import numpy as np
import pytest
from helpers import POOL

import opcli

ONES = np.ones((3, 2))
SHARDS = {"X": np.int32([1]), "index_num": 4, "nshards": 2, "shard_id": 0}
BAD_JOBS = [
    ("no-such-thing", {}, "The operators are cross-entropy,"),
    ("shard-index-grad", SHARDS, "has no gradient"),
    ("shard-index", {"X": [1], "nshards": 2, "shard_id": 0}, "Give index_num"),
    ("shard-index", {**SHARDS, "X": [1.5]}, "X[0] is 1.5, but an index is a whole number"),
    ("shard-index", {**SHARDS, "X": np.float32([2**25])}, "beyond 2^24"),
    ("shard-index", {**SHARDS, "X": np.uint64([2**63])}, "beyond 2^63"),
    ("shard-index", {**SHARDS, "X": [np.nan]}, "is nan"),
    ("cross-entropy-grad", {"X": ONES, "Label": [0, 1, 1]}, "grad_ones=True"),
    ("sample-logits", {"Logits": ONES, "Labels": [0, 1, 1], "num_samples": 10**14, "uniq": False}, "of memory"),
    ("sequence-pool", {**POOL, "X@LOD0": [0, 2, 1, 3]}, "X@LOD0[2] is 1, after 2"),
    ("sequence-pool", {**POOL, "X@LOD0": [0, 2]}, "ends at 2, but the LoD must cover all 3 rows"),
    ("sequence-pool", {**POOL, "X@LOD0": [2, 1]}, "look like lengths"),
    ("sequence-pool", {**POOL, "X@LOD0": [1, 3, 4]}, "1-based"),
    ("sequence-pool", {**POOL, "X@LOD0": []}, "is empty"),
    ("sequence-pool", {**POOL, "X@LOD0": [[0, 1], [2, 3]]}, "one row or one column"),
    ("sequence-pool", {"X": ONES, "lengths": [4, -1]}, "lengths[1] is -1"),
    ("sequence-pool", {"X": ONES, "lengths": [0, 2, 3]}, "look like offsets"),
    ("sequence-pool", {**POOL, "X@LOD1": [0, 1, 3]}, "cover all 2 sequences of X@LOD1"),
    ("sequence-pool", {**POOL, "X@LOD2": [0, 3]}, "X@LOD1 is missing"),
    ("sequence-pool", {**POOL, "X": [[1], [2, 3]]}, "with their offsets"),
    ("sequence-pool", {**POOL, "X": np.ma.masked_equal(ONES, 1)}, "masked"),
]


@pytest.mark.parametrize(("operator", "tensors", "message"), BAD_JOBS)
def test_bad_job(operator, tensors, message):
    with pytest.raises(opcli.InputError, match=re.escape(message)):
        opcli.run(operator, tensors)


@pytest.mark.parametrize(
    "setting", [{"pool_type": "SUM"}, {"device": "tpu"}, {"threads": 0}, {"compat": "x"}, {"memory": "much"}]
)
def test_bad_argument(setting):
    with pytest.raises(opcli.InputError, match=str(*setting.values()) if "pool_type" not in setting else "pool_type"):
        opcli.run("sequence-pool", POOL, **setting)
