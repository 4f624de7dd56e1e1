"""embedding-pool's gradient, on both devices. The forward passes are sequence-pool's own."""

from typing import Any

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, cast, fma, load, present, rank, team, total, type_of
from opcli.kernels.scalars import team_sum
from opcli.kernels.tables import Picks, RowSums
from opcli.ops.job import Block
from opcli.ops.sequence_pool import ROOTS
from opcli.ops.sequence_pool.passes import Pooling
from opcli.ops.sequence_pool.rows import BAD, Cut, Rows, divisor, has_bad_offsets, length, source, span

TILE = 256  # rows


def assign(item: int, rows: Rows, cut: Cut, roots: int, picks: Picks, dy: Matrix, dweights: Matrix) -> bool:
    """Write each row's term of the table's gradient, and the gradient of its weight."""
    s, begin, end = span(cut, item)
    real = type_of(dy)
    bad = has_bad_offsets(item, cut)
    if s < 0:
        return bad
    share = real(1) / divisor(real(length(cut, s)), roots, real(1))
    for r in range(begin + rank(), end, team()):
        slot = source(rows, r)
        picks.slots[r, 0] = slot
        picks.weights[r, 0] = real(rows.weights[r, 0]) if present(rows.weights) else share
        if present(picks.sources):
            picks.sources[r] = s
        bad |= slot == BAD
    for r in range(begin, end if present(dweights) else begin):
        slot = source(rows, r)
        products = cast(0, dy)
        for c in range(rank() * LANES, dy.shape[1] if slot >= 0 else 0, team() * LANES):
            products = fma(load(rows.values, slot, c), load(dy, s, c), products)
        value = team_sum(total(products))
        if rank() == 0:
            dweights[r, 0] = value
    return bad


class Gradient(Pooling):
    _sums: RowSums | None = None

    def sums(self) -> RowSums:
        self._sums = self._sums or self.row_sums("W")
        return self._sums

    def add(self, block: Block, picks: Picks) -> None:
        self.sums().add(picks)

    def __call__(self, block: Block) -> None:
        launcher = self.launcher
        count = len(block.rows)
        dy = self.slopes(block)
        # Bad offsets would leave rows without a pick, and a GPU goes on after it has found them.
        room = launcher.empty if launcher.module == "cpu" else launcher.zeros
        slots = room((count, 1), np.int64)
        weights = room((count, 1), self.plan.dtype)
        roots = ROOTS.get(self.plan.attrs["pooltype"])
        if roots is None:  # each column has a row of its own, so the looked-up rows' gradient is written out
            picks = Picks(slots, weights, launcher.zeros((count, dy.shape[1]), self.plan.dtype))
            self.route(block, dy, picks.x)
        else:
            picks = Picks(slots, weights, dy, room((count,), np.int64))
        cut = self.cut(block, TILE, TILE)
        rows = self.rows(block)
        args = rows, cut, roots or 0, picks, dy, block.get("Weights@GRAD")
        launcher.run_rows(assign, cut.slots + len(dy), (dy, rows.values), *args)
        if "W@GRAD" in self.plan.outputs and count:
            self.add(block, picks)

    def finish(self) -> dict[str, Any]:
        return {"W@GRAD": self.sums().finish()[0]} if "W@GRAD" in self.plan.outputs else {}
