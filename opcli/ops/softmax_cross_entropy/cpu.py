"""softmax-cross-entropy on the CPU. Narrow rows would leave most lanes idle, so there each lane takes a row."""

import math

from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Matrix, cast, exp_nonpositive, load_whole, log1p, store, where
from opcli.kernels.targets import Targets
from opcli.ops.job import Block
from opcli.ops.softmax_cross_entropy import portable
from opcli.ops.softmax_cross_entropy.portable import Gradient

__all__ = ["Forward", "Gradient"]
NARROW = 5 * LANES  # columns


def narrow_loss(start: int, stop: int, x: Matrix, targets: Targets, loss: Matrix, tile: Matrix) -> int:
    """Over groups of LANES rows, which `tile` holds transposed, followed by their logits at the labels.

    `loss` is one row. A row that does not count becomes one whose loss is 0.
    """
    width = x.shape[1]
    for first in range(start * LANES, stop * LANES, LANES):
        for k in range(LANES):
            label = targets.labels[first + k, 0] if first + k < len(x) else targets.ignored
            if label == targets.ignored:
                for c in range(width + 1):
                    tile[c, k] = -math.inf if 0 < c < width else 0.0
                continue
            if label < 0 or label >= width:
                return first + k
            for c in range(width):
                tile[c, k] = x[first + k, c]
            tile[width, k] = x[first + k, label]
        top = cast(-math.inf, tile)
        others = cast(0, tile)
        ties = cast(-1, tile)
        for c in range(width):
            top = where(load_whole(tile, c, 0) > top, load_whole(tile, c, 0), top)
        for c in range(width):
            value = load_whole(tile, c, 0)
            others += where(value == top, 0, exp_nonpositive(value - top))
            ties += cast(value == top, tile)
        store(loss, 0, first, top - load_whole(tile, width, 0) + log1p(others + ties))
    return -1


class Forward(portable.Forward):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        x = block["Logits"]
        width = self.plan["K"]
        if width > NARROW or self.plan.attrs["soft_label"] or self.plan["NT"] != 1:
            return super().__call__(block)
        args = (x, block.targets, block["Loss"].reshape(1, -1))
        tile = ((width + 1, LANES), self.plan.dtype)
        self.launcher.run(narrow_loss, self.launcher.vectors(len(x)), LANES * (64 + 16 * width), *args, scratch=[tile])
