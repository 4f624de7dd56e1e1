"""shard-index on the GPU."""

from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, any_of, load, rank, store, team
from opcli.ops.job import Block, Pass
from opcli.ops.shard_index import Shard, shard_of
from opcli.ops.shard_index.cpu import renumbered


def renumber(i: int, x: Matrix, first: int, shard: Shard, out: Matrix) -> bool:
    """A thread has two vectors from `first` on, so that two loads are in flight. `x` and `out` are one row each."""
    at = first + (2 * i * team() + rank()) * LANES
    other = at + team() * LANES
    if at + LANES > x.shape[1]:
        return False
    has_other = other + LANES <= x.shape[1]
    a = load(x, 0, at)
    b = load(x, 0, other if has_other else at)
    a, a_bad = renumbered(a, shard)
    b, b_bad = renumbered(b, shard)
    store(out, 0, at, a)
    if has_other:
        store(out, 0, other, b)
    return any_of(a_bad | b_bad)


class Forward(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        gpu = self.launcher
        x = block["X"].reshape(1, -1)
        out = block["Out"].reshape(1, -1)
        lanes = gpu.lanes_for(x, out, peeled=True)
        size = gpu.team_for(32)
        shard = shard_of(self.plan)
        gpu.run(renumber, -(-x.size // (2 * size * lanes)), 0, x, 0, shard, out, team=size, lanes=lanes)
        if spare := x.size % lanes:
            gpu.run(renumber, -(-spare // (2 * size)), 0, x, x.size - spare, shard, out, team=size)
