"""sequence-pool on the CPU. Threads share the rows, not the sequences."""

from typing import Any

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import LEAST_SHARED, Threads
from opcli.ops.job import Block
from opcli.ops.sequence_pool import ROOTS, passes
from opcli.ops.sequence_pool.cpu_kernels import add, add_narrow, maximum, spread
from opcli.ops.sequence_pool.passes import Census
from opcli.ops.sequence_pool.rows import Cut, Pooled, Rows, Rule

__all__ = ["Census", "Forward", "Gradient"]
PIECE = 1 << 17  # entries
LONG = 8  # pieces
TILE = 4096  # entries


def cuts_by_rows(cpu: Threads, cut: Cut, row_bytes: int) -> list[int]:
    """Ranges of items with about equal rows, and none with too many empty sequences."""
    rows = [cut.first + row for row in cpu.cuts(cut.rows, row_bytes)[1:-1]]
    sequences = {*np.searchsorted(cut.offsets[:-1], rows).tolist(), *cpu.cuts(len(cut.offsets) - 1, row_bytes)}
    return [*cpu.cuts(cut.slots, cut.tile * row_bytes / 2)[:-1], *sorted(cut.slots + each for each in sequences)]


class Forward(passes.Forward):
    launcher: Threads

    def tiling(self, width: int) -> tuple[int, int]:
        tile = max(PIECE // max(width, 1), 32)
        return tile, LONG * tile

    def reduce(self, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled, owners: Any) -> None:
        width = out.values.shape[1]
        args = (rows, cut, rule, out, pieces, owners)
        kernel: Any = add if width > LANES else add_narrow
        scratch: list[Any] = [((1, width + 2 * LANES), np.float64)]
        if rule.roots < 0:
            kernel = maximum
            scratch = [((1, width + LANES), dtype) for dtype in (out.values.dtype, np.int32)]
        elif width <= LANES:
            args += (rows.values.reshape(1, -1),)  # type: ignore[assignment]
        row_bytes = width * out.values.itemsize + 16
        items = cut.slots + len(out.values)
        if (cut.rows + items) * row_bytes < 2 * LEAST_SHARED:  # these loops are the quickest for their bytes
            return self.launcher.run(kernel, items, 0, *args, scratch=scratch)
        self.launcher.run_between(kernel, cuts_by_rows(self.launcher, cut, row_bytes), *args, scratch=scratch)


class Gradient(passes.Pooling):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        dx = block["X@GRAD"]
        roots = ROOTS.get(self.plan.attrs["pooltype"])
        if roots is None:
            return self.route(block, dx)
        rows = max(TILE // max(dx.shape[1], 1), 1)
        args = block.get("Mask"), self.cut(block, rows), roots, block["Out@GRAD"], dx.reshape(1, -1)
        tile = (1, rows * dx.shape[1] + LANES), dx.dtype
        self.launcher.run(spread, len(dx), dx.shape[1] * dx.itemsize + 16, *args, scratch=[tile])
