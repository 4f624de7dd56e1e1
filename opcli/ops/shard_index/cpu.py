"""shard-index on the CPU."""

import numpy as np

from opcli.host import Array
from opcli.kernels.jit import kernel
from opcli.kernels.launch import Threads
from opcli.kernels.simd import LANES, any_of, cast, load, prefetch, store, where
from opcli.ops.job import Block, Pass
from opcli.ops.shard_index import shard_range


@kernel
def shard(start: int, stop: int, x: Array, low: int, high: int, limit: int, ignored: int, out: Array) -> int:
    bad = cast(0, np.int64) < 0
    for at in range(start * LANES, stop * LANES, LANES):
        prefetch(x, 0, at + 512)
        prefetch(x, 0, at + 520)
        index = cast(load(x, 0, at), np.int64)
        bad |= (index < 0) | (index >= limit)
        store(out, 0, at, where((index >= low) & (index < high), index - low, ignored))
    return 0 if any_of(bad) else -1


class Forward(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        job, x, out = self.job, block["X"].reshape(1, -1), block["Out"].reshape(1, -1)
        args = x, *shard_range(job), job["index_num"], job.attrs["ignore_value"], out
        self.on.run(shard, -(-x.size // LANES), 2 * LANES * x.itemsize, *args)
