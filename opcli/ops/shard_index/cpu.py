"""shard-index on the CPU."""

import numpy as np

from opcli.kernels import CACHED, LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    any_of,
    cast,
    load,
    prefetch_vector,
    store,
    stream,
    until_aligned,
    where,
)
from opcli.ops.job import Block, Pass
from opcli.ops.shard_index import Shard, shard_of


def renumbered(index: Vector, shard: Shard) -> tuple[Vector, Vector]:
    """The result, and the mask of the indices that are out of range."""
    index = cast(index, np.int64)
    inside = (index >= shard.low) & (index < shard.high)
    return where(inside, index - shard.low, shard.ignored), (index < 0) | (index >= shard.limit)


def renumber(start: int, stop: int, x: Matrix, shard: Shard, out: Matrix) -> int:
    """An item is a vector. `x` and `out` are one row each."""
    bad = cast(0, x) < 0
    streamed = until_aligned(out, 0, 0) == 0 and out.shape[1] * out.itemsize > CACHED
    for at in range(start * LANES, stop * LANES, LANES):
        prefetch_vector(x, 0, at + 512)
        within, outside = renumbered(load(x, 0, at), shard)
        bad |= outside
        if streamed and at + LANES <= x.shape[1]:
            stream(out, 0, at, within)
        else:
            store(out, 0, at, within)
    return 0 if any_of(bad) else -1


class Forward(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        x = block["X"].reshape(1, -1)
        out = block["Out"].reshape(1, -1)
        self.launcher.run(renumber, -(-x.size // LANES), 2 * LANES * x.itemsize, x, shard_of(self.plan), out)
