"""shard-index: global indices as one shard sees them."""

from typing import NamedTuple

import numpy as np

from opcli.errors import InputError, Option
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Operator
from opcli.ops.plan import Plan
from opcli.ops.specs import Inferred, Size, Specs
from opcli.ops.tensors import Bounds, Kind, Tensor


def infer(specs: Specs) -> Inferred:
    index_num, nshards, shard_id = (specs.attribute(name) for name in ("index_num", "nshards", "shard_id"))
    if shard_id >= nshards:
        raise InputError(
            f"shard_id is {shard_id}, outside [0, {nshards}), the shards that ", Option("nshards"), " gives"
        )
    given = specs.inputs["X"].dtype
    ignored = specs.attrs["ignore_value"]
    limits = np.iinfo(np.int32 if (given.kind, given.itemsize) == ("i", 4) else np.int64)
    if not limits.min <= ignored <= limits.max:
        raise InputError(f"ignore_value is {ignored}, which does not fit the {limits.dtype} of X")
    return Inferred({"index_num": Size(index_num, "index_num")}, dtypes={"Out": limits.dtype})


class Shard(NamedTuple):
    """The indices in [low, high) belong to it, of those in [0, limit)."""

    low: int
    high: int
    limit: int
    ignored: int


def shard_of(plan: Plan) -> Shard:
    limit = plan.attrs["index_num"]
    number = plan.attrs["shard_id"]
    size = -(-limit // plan.attrs["nshards"])
    return Shard(min(number * size, limit), min((number + 1) * size, limit), limit, plan.attrs["ignore_value"])


OPERATOR = Operator(
    name="shard-index",
    summary="Renumber indices for one shard, and mask those of the other shards.",
    formula="""\
size = ceil(index_num / nshards)
Out  = X mod size   where X div size = shard_id
       ignore_value elsewhere""",
    inputs=(
        Tensor("X", "N ...", "indices in [0, index_num)", Kind.INTEGER, bounds=Bounds("index_num"), lod=slice(None)),
    ),
    outputs=(Tensor("Out", "N ...", "the indices within the shard", Kind.INTEGER, lod=slice(None)),),
    attributes=(
        Attribute("index_num", int, None, "The number of indices in all shards together.", least=1, required=True),
        Attribute("nshards", int, None, "The number of shards.", least=1, required=True),
        Attribute("shard_id", int, None, "This shard, from 0.", least=0, required=True),
        Attribute("ignore_value", int, -1, "What an index of another shard becomes."),
    ),
    infer=infer,
)
