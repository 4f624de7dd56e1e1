"""shard-index on the CPU."""

import numpy as np

from opcli.host import Array
from opcli.kernels.jit import kernel
from opcli.kernels.launch import Threads
from opcli.kernels.simd import LANES, any_of, cast, load, prefetch_vector, store, stream, until_aligned, where
from opcli.ops.job import Block, Pass
from opcli.ops.shard_index import shard_range


@kernel
def shard(start: int, stop: int, x: Array, low: int, high: int, limit: int, ignored: int, out: Array) -> int:
    """Over runs of LANES entries; `x` and `out` are one row each."""
    bad, aligned = cast(0, np.int64) < 0, until_aligned(out, 0, 0) == 0
    for at in range(start * LANES, stop * LANES, LANES):
        prefetch_vector(x, 0, at + 512)
        index = cast(load(x, 0, at), np.int64)
        bad |= (index < 0) | (index >= limit)
        within = where((index >= low) & (index < high), index - low, ignored)
        if aligned and at + LANES <= x.shape[1]:
            stream(out, 0, at, within)
        else:
            store(out, 0, at, within)
    return 0 if any_of(bad) else -1


class Forward(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        job, x, out = self.job, block["X"].reshape(1, -1), block["Out"].reshape(1, -1)
        args = x, *shard_range(job), job["index_num"], job.attrs["ignore_value"], out
        self.on.run(shard, -(-x.size // LANES), 2 * LANES * x.itemsize, *args)
