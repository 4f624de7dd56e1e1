"""sequence-pool on the GPU.

A thread has one vector of columns of a short sequence or of a piece. Neighbouring threads read neighbouring
columns, and narrow sequences share a warp. No thread walks more than TILE rows, but in a small job: one launch
is quicker there than two.
"""

import math
from typing import Any

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, Vector, cast, load, present, rank, store, team, type_of, where
from opcli.ops.job import Block
from opcli.ops.plan import Plan
from opcli.ops.sequence_pool import ROOTS, passes
from opcli.ops.sequence_pool.passes import NOWHERE, Census
from opcli.ops.sequence_pool.rows import (
    BAD,
    Cut,
    Pooled,
    Rows,
    Rule,
    claim,
    divisor,
    end_row,
    has_bad_offsets,
    length,
    source,
    span,
)

__all__ = ["Census", "Forward", "Gradient"]
TILE = 128  # rows
SMALL_JOB = 4096  # rows


def _fetch(rows: Rows, r: int, end: int, c: int, nothing: Vector) -> tuple[Vector, bool]:
    """A vector of row r, or `nothing` if that does not count; and whether its id is bad."""
    row = source(rows, r) if r < end else -1
    if row < 0:
        return nothing, row == BAD
    return load(rows.values, row, c) * rows.weights[r, 0] if present(rows.weights) else load(rows.values, row, c), False


def add(item: int, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled) -> bool:
    s, begin, end = claim(cut, item, pieces.owners)
    real = type_of(out.values)
    bad = has_bad_offsets(item, cut)
    if s < 0:
        return bad
    count = length(cut, s)
    by = divisor(real(count), rule.roots, real(1))
    for c in range(rank() * LANES, out.values.shape[1], team() * LANES):
        total = zero = cast(0, out.values)
        r = begin
        while r < end:  # four loads in flight
            v0, b0 = _fetch(rows, r, end, c, zero)
            v1, b1 = _fetch(rows, r + 1, end, c, zero)
            v2, b2 = _fetch(rows, r + 2, end, c, zero)
            v3, b3 = _fetch(rows, r + 3, end, c, zero)
            total += (v0 + v1) + (v2 + v3)
            bad |= b0 | b1 | b2 | b3
            r = min(r + 4, end)  # a step that the compiler does not unroll, which would take many more registers
        if item < cut.slots:
            store(pieces.values, item, c, total)
        else:
            store(out.values, s, c, total / by if count else cast(rule.pad, out.values))
    return bad


def _higher(best: Vector, place: Vector, value: Vector, r: int, nan_wins: bool) -> tuple[Vector, Vector]:
    better = (value > best) | ((value != value) & (best == best) & nan_wins)
    return where(better, value, best), where(better, r, place)


def maximum(item: int, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled) -> bool:
    s, begin, end = claim(cut, item, pieces.owners)
    bad = has_bad_offsets(item, cut)
    for c in range(rank() * LANES, out.values.shape[1] if s >= 0 else 0, team() * LANES):
        head = end_row(cut, s, False) - cut.first
        least = cast(-math.inf, out.values)
        has_head = begin <= head < end
        best = _fetch(rows, head, end, c, least)[0] if has_head else least
        place = cast(cast(head - begin if has_head else -1, out.values), np.int32)
        for r in range(begin, end, 4):
            v0, b0 = _fetch(rows, r, end, c, least)
            v1, b1 = _fetch(rows, r + 1, end, c, least)
            v2, b2 = _fetch(rows, r + 2, end, c, least)
            v3, b3 = _fetch(rows, r + 3, end, c, least)
            best, place = _higher(best, place, v0, r - begin, present(rule.nan_wins))
            best, place = _higher(best, place, v1, r + 1 - begin, present(rule.nan_wins))
            best, place = _higher(best, place, v2, r + 2 - begin, present(rule.nan_wins))
            best, place = _higher(best, place, v3, r + 3 - begin, present(rule.nan_wins))
            bad |= b0 | b1 | b2 | b3
        index = where(place < 0, -1, cast(place, np.int64) + (cut.first + begin))
        if item < cut.slots:
            store(pieces.values, item, c, best)
            store(pieces.chosen, item, c, index)
        else:
            store(out.values, s, c, best if has_head else cast(rule.pad, out.values))
            if present(out.chosen):
                store(out.chosen, s, c, index)
    return bad


def spread(item: int, mask: Matrix, cut: Cut, roots: int, dy: Matrix, dx: Matrix) -> bool:
    s, begin, end = span(cut, item)
    real = type_of(dx)
    for c in range(rank() * LANES, dx.shape[1] if s >= 0 else 0, team() * LANES):
        slope = load(dy, s, c) / divisor(real(length(cut, s)), roots, real(1))
        for r in range(begin, end):
            store(dx, r, c, cast(0, dx) if present(mask) and mask[r, 0] == 0 else slope)
    return has_bad_offsets(item, cut)


def _shape_of_teams(launcher: Any, *arrays: Any) -> dict[str, Any]:
    """These teams exchange nothing, so they can have exactly a thread for each vector of a row."""
    lanes = launcher.lanes_for(*arrays)
    vectors = max(arrays[0].shape[1] // lanes, 1)
    return {"team": -(-vectors // -(-vectors // launcher.team_for(256, 256))), "lanes": lanes, "apart": True}


class Forward(passes.Forward):
    @staticmethod
    def tiling(plan: Plan) -> tuple[int, int]:
        return TILE, TILE

    def cut(self, block: Block, tile: int = 1, longest: int = NOWHERE) -> Cut:
        cut = super().cut(block, tile, longest)
        is_small = cut.is_whole and cut.rows <= min(SMALL_JOB, TILE // 2 * len(block.sequences))
        return Cut(cut.offsets, 0, cut.rows, cut.census, tile, NOWHERE, 0, True) if is_small else cut

    def reduce(self, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled) -> None:
        teams = _shape_of_teams(self.launcher, out.values, rows.values, out.chosen)
        kernel = maximum if rule.roots < 0 else add
        self.launcher.run(kernel, cut.slots + len(out.values), 0, rows, cut, rule, out, pieces, **teams)


class Gradient(passes.Pooling):
    def __call__(self, block: Block) -> None:
        dy = self.slopes(block)
        dx = block["X@GRAD"]
        roots = ROOTS.get(self.plan.attrs["pooltype"])
        if roots is None:
            return self.route(block, dy, dx)
        cut = self.cut(block, TILE, TILE)
        teams = _shape_of_teams(self.launcher, dx, dy)
        self.launcher.run(spread, cut.slots + len(dy), 0, block.get("Mask"), cut, roots, dy, dx, **teams)
