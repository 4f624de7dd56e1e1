"""Merges the pieces of long sequences.

A GPU merges them in a tree of two levels. The tiles fall into groups. Each sequence that reaches into a group from an
earlier one first gets its pieces there merged into that of the group's first tile.
"""

import math
from typing import Any, NamedTuple

from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, exchange, present, rank, team, type_of
from opcli.kernels.scalars import team_sum
from opcli.ops.sequence_pool.rows import Cut, Pooled, Rule, bounds, divisor, end_row, length

MOST_UNGROUPED = 256  # tiles


class Chain(NamedTuple):
    """The pieces that make up a result: one for each tile up to the end of the first group, and then for each group."""

    slot: int
    """That of the first."""
    tiles: int
    group: int


def _in_first_group(chain: Chain) -> int:
    return chain.group - (chain.slot >> 1) % chain.group


def _count(chain: Chain) -> int:
    head = min(_in_first_group(chain), chain.tiles)
    return head + (chain.tiles - head + chain.group - 1) // chain.group


def _slot_of(chain: Chain, piece: int, head: int) -> int:
    tiles = piece if piece < head else head + (piece - head) * chain.group
    return chain.slot if piece == 0 else (chain.slot & -2) + 2 * tiles


def _from_slot(cut: Cut, owners: Matrix, slot: int) -> tuple[int, bool, int]:
    """A slot's sequence or −1, whether it has its first piece in the block there, and its tiles from there on."""
    s = owners[slot] + 0
    if s < 0:
        return -1, False, 0
    begin, end = bounds(cut, s)
    return s, begin >= (slot >> 1) * cut.tile, (end - 1) // cut.tile - (slot >> 1) + 1


def _sum(pieces: Pooled, chain: Chain, c: int) -> float:
    total = 0.0
    head = _in_first_group(chain)
    for piece in range(rank(), _count(chain), team()):
        total += pieces.values[_slot_of(chain, piece, head), c]
    return team_sum(total)


def _better(value: Any, row: int, other: Any, other_row: int) -> tuple[Any, int]:
    """A NaN wins, and the lower row on a tie. A row of −1 stands for nothing."""
    tied = value == other or (value != value and other != other)
    wins = other_row < row if tied else other > value or other != other
    return (other, other_row) if row < 0 or (other_row >= 0 and wins) else (value, row)


def _best(pieces: Pooled, chain: Chain, c: int) -> tuple[Any, int]:
    best = type_of(pieces.values)(-math.inf)
    row = -1
    head = _in_first_group(chain)
    for piece in range(rank(), _count(chain), team()):
        slot = _slot_of(chain, piece, head)
        best, row = _better(best, row, pieces.values[slot, c], pieces.chosen[slot, c])
    distance = team() >> 1
    while distance:
        best, row = _better(best, row, exchange(best, rank() ^ distance), exchange(row, rank() ^ distance))
        distance >>= 1
    return best, row


def merge_group(item: int, cut: Cut, pieces: Pooled, group: int) -> None:
    """Over the groups, and in each over the columns."""
    slot = 2 * group * (item // pieces.values.shape[1])
    c = item % pieces.values.shape[1]
    s, is_first, tiles = _from_slot(cut, pieces.owners, slot)
    if s < 0 or is_first:
        return
    chain = Chain(slot, min(tiles, group), 1)
    if present(pieces.chosen):
        best, row = _best(pieces, chain, c)
        if rank() == 0:
            pieces.values[slot, c] = best
            pieces.chosen[slot, c] = row
    else:
        total = _sum(pieces, chain, c)
        if rank() == 0:
            pieces.values[slot, c] = total


class Steps(NamedTuple):
    columns: int
    """The items that share a slot, each with every so many columns."""
    group: int


def merge_sums(item: int, cut: Cut, rule: Rule, pieces: Pooled, carries: Any, out: Pooled, steps: Steps) -> None:
    """Over the slots. `carries` is what comes in from the block before, and what goes on."""
    slot = item // steps.columns
    before, after = carries
    s, is_first, tiles = _from_slot(cut, pieces.owners, slot)
    for c in range(item % steps.columns, out.values.shape[1] if is_first else 0, steps.columns):
        total = _sum(pieces, Chain(slot, tiles, steps.group), c)
        total += before.values[0, c] if present(before.values) and s == 0 else 0.0
        if rank() == 0:
            rows = length(cut, s)
            out.values[s, c] = total / divisor(float(rows), rule.roots, 1.0) if rows else rule.pad
            if present(after.values) and s == len(out.values) - 1:
                after.values[0, c] = total


def merge_maxima(item: int, cut: Cut, rule: Rule, pieces: Pooled, carries: Any, out: Pooled, steps: Steps) -> None:
    """As `merge_sums`, for maxima and their rows."""
    slot = item // steps.columns
    before, after = carries
    real = type_of(out.values)
    s, is_first, tiles = _from_slot(cut, pieces.owners, slot)
    for c in range(item % steps.columns, out.values.shape[1] if is_first else 0, steps.columns):
        best, row = _best(pieces, Chain(slot, tiles, steps.group), c)
        if present(before.values) and s == 0:
            best, row = _better(real(before.values[0, c]), before.chosen[0, c] + 0, best, row)
        if rank() == 0:
            out.values[s, c] = best if length(cut, s) else real(rule.pad)
            if present(out.chosen):
                out.chosen[s, c] = row if row >= 0 else end_row(cut, s, False)
            if present(after.values) and s == len(out.values) - 1:
                after.values[0, c] = best
                after.chosen[0, c] = row


def merge_pieces(launcher: Launcher, cut: Cut, rule: Rule, pieces: Pooled, carries: Any, out: Pooled) -> None:
    width = out.values.shape[1]
    tiles = cut.slots // 2
    size = launcher.team_for(tiles // 8)
    group = math.isqrt(tiles) if size > 1 and tiles > MOST_UNGROUPED else 1
    if group > 1:
        launcher.run(merge_group, -(-tiles // group) * width, 0, cut, pieces, group, team=size)
    steps = Steps(max(min(width, (1 << 21) // (cut.slots * size)), 1) if size > 1 else 1, group)
    args = cut, rule, pieces, carries, out, steps
    launcher.run(merge_maxima if rule.roots < 0 else merge_sums, cut.slots * steps.columns, 8 * width, *args, team=size)
