"""shard-index: global indices as one shard sees them."""

import numpy as np

from opcli.ops.declare import Attribute, Kind, Operator, Tensor
from opcli.ops.job import Job


def plan(job: Job) -> None:
    index_num, nshards, shard_id = (job.attribute(name) for name in ("index_num", "nshards", "shard_id"))
    if shard_id >= nshards:
        raise job.refusal(f"shard_id is {shard_id}, outside [0, {nshards}), the shards that --nshards gives")
    job.fix("index_num", index_num, "index_num")
    given = job.given["X"].dtype
    job.dtypes["Out"] = np.dtype(np.int32 if (given.kind, given.itemsize) == ("i", 4) else np.int64)
    limits, ignored = np.iinfo(job.dtypes["Out"]), job.attrs["ignore_value"]
    if not limits.min <= ignored <= limits.max:
        raise job.refusal(f"ignore_value is {ignored}, which does not fit the {limits.dtype} of X")


def shard_range(job: Job) -> tuple[int, int]:
    """The indices that belong to the shard."""
    size, shard = -(-job["index_num"] // job.attrs["nshards"]), job.attrs["shard_id"]
    return min(shard * size, job["index_num"]), min((shard + 1) * size, job["index_num"])


OPERATOR = Operator(
    name="shard-index",
    summary="Renumber indices for one shard, and mask those of the other shards.",
    formula="""\
size = ceil(index_num / nshards)
Out  = X mod size   where X div size = shard_id
       ignore_value elsewhere""",
    inputs=(Tensor("X", "...", "indices in [0, index_num)", Kind.INTEGER, below="index_num", lod=slice(None)),),
    outputs=(Tensor("Out", "...", "the indices within the shard", Kind.INTEGER, lod=slice(None)),),
    attributes=(
        Attribute("index_num", int, None, "The number of indices in all shards together.", least=1, required=True),
        Attribute("nshards", int, None, "The number of shards.", least=1, required=True),
        Attribute("shard_id", int, None, "This shard, from 0.", least=0, required=True),
        Attribute("ignore_value", int, -1, "What an index of another shard becomes."),
    ),
    plan=plan,
)
