"""cross-entropy on the CPU. With hard labels, the probabilities are gathered first, and their logarithms in vectors."""

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, load, log, store
from opcli.kernels.scalars import tol_vector
from opcli.kernels.targets import Targets
from opcli.ops.cross_entropy import portable
from opcli.ops.cross_entropy.portable import Gradient, Match, is_bad
from opcli.ops.job import Block

__all__ = ["Forward", "Gradient", "Match"]
TILE = 32 * LANES  # rows


def forward(start: int, stop: int, x: Matrix, targets: Targets, strict: bool, y: Matrix) -> int:
    """An item is a tile of rows. `y` is one row."""
    for top in range(start * TILE, stop * TILE, TILE):
        bottom = min(top + TILE, len(x))
        for i in range(top, bottom):
            if targets.labels[i, 0] == targets.ignored:
                y[0, i] = 1
            elif is_bad(i, x, targets, strict):
                return i
            else:
                y[0, i] = x[i, targets.labels[i, 0]]
        for i in range(top, bottom, LANES):
            store(y, 0, i, 0 - tol_vector(log(load(y, 0, i, 1))))
    return -1


class Forward(portable.Forward):
    def __call__(self, block: Block) -> None:
        if self.plan.attrs["soft_label"]:
            return super().__call__(block)
        x = block["X"]
        y = block["Y"].reshape(1, -1)
        self.launcher.run(forward, -(-len(x) // TILE), 128 * TILE, x, block.targets, not self.plan.compat, y)
