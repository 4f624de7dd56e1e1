"""shard-index on the GPU."""

from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import device, kernel, refuse
from opcli.kernels.gpu.launch import Streams, flat
from opcli.ops.job import Block, Pass
from opcli.ops.shard_index import shard_range


@device
def within(index: int, low: int, high: int, ignored: int) -> int:
    return index - low if low <= index < high else ignored


@kernel
def shard(x: Array, low: int, high: int, limit: int, ignored: int, out: Array, fault: Array) -> None:
    """Four entries a thread, so that four loads are in flight."""
    stride, last = cuda.gridsize(1), len(x) - 1
    for i0 in range(cuda.grid(1), len(x), 4 * stride):
        i1, i2, i3 = min(i0 + stride, last), min(i0 + 2 * stride, last), min(i0 + 3 * stride, last)
        a, b, c, d = x[i0], x[i1], x[i2], x[i3]
        if min(a, b, c, d) < 0 or max(a, b, c, d) >= limit:
            refuse(fault, 0)
        out[i0] = within(a, low, high, ignored)
        if i0 + stride <= last:
            out[i1] = within(b, low, high, ignored)
        if i0 + 2 * stride <= last:
            out[i2] = within(c, low, high, ignored)
        if i0 + 3 * stride <= last:
            out[i3] = within(d, low, high, ignored)


class Forward(Pass[Streams]):
    def __call__(self, block: Block) -> None:
        job, x = self.job, flat(block["X"])
        args = x, *shard_range(job), job["index_num"], job.attrs["ignore_value"], flat(block["Out"]), self.on.fault
        self.on.run(shard, -(-x.size // 4), *args)
