"""The CPU's loop for the gradient of SUM, AVERAGE and SQRT."""

from typing import NamedTuple

from opcli.kernels import CACHED, LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    as_bits,
    cast,
    hidden,
    load,
    load_whole,
    prefetch,
    present,
    store_first,
    store_whole,
    stream,
    until_aligned,
)
from opcli.kernels.scalars import last_at_most
from opcli.ops.sequence_pool.rows import Cut, divisor, length

AHEAD = 1024  # entries
SPARE = 4  # rows


class Streamed(NamedTuple):
    flat: Matrix
    """The gradient as one row."""
    tile: Matrix
    """`cut.tile` rows at a time are laid out here, with SPARE vectors after them."""
    choices: Matrix
    """What padding gets, and what the other rows of a sequence get, each filled up to whole vectors."""


def _repeat_narrow(slope: Vector, begin: int, end: int, width: int, tile: Matrix) -> None:
    """SPARE rows at a time, so that most sequences take one turn. Later rows overwrite those that are too many."""
    at = begin
    while at < end:
        for k in range(SPARE):
            store_whole(tile, 0, at + k * width, slope)
        at = hidden(at + SPARE * width)


def _repeat(choices: Matrix, mask: Matrix, rows: tuple[int, int], at: int, width: int, tile: Matrix) -> None:
    """From the entry `at` on. The mask picks a row's source, as a branch on it would be guessed wrong."""
    r = rows[0]
    while r < rows[1]:
        choice = hidden(mask[r] & 1) if present(mask) else 1
        store_whole(tile, 0, at, load_whole(choices, choice, 0))
        c = LANES
        while c < width:
            store_whole(tile, 0, at + c, load_whole(choices, choice, c))
            c = hidden(c + LANES)
        at += width
        r = hidden(r + 1)


def _copy_out(tile: Matrix, count: int, flat: Matrix, base: int) -> None:
    if flat.shape[1] * flat.itemsize <= CACHED:
        for at in range(0, count, LANES):
            store_first(flat, 0, base + at, load_whole(tile, 0, at), count - at)
        return
    at = min(until_aligned(flat, 0, base), count)
    for k in range(at):
        flat[0, base + k] = tile[0, k]
    while at + LANES <= count:
        stream(flat, 0, base + at, load_whole(tile, 0, at))
        at += LANES
    for k in range(at, count):
        flat[0, base + k] = tile[0, k]


def spread(start: int, stop: int, mask: Matrix, cut: Cut, roots: int, dy: Matrix, out: Streamed) -> None:
    """Over rows of the gradient: each gets its sequence's `dy`, scaled."""
    flat, tile, choices = out
    s = last_at_most(cut.offsets, len(dy), cut.first + start)
    width = dy.shape[1]
    for c in range(0, choices.shape[1], LANES):
        store_whole(choices, 0, c, 0)
    for top in range(start, stop, cut.tile):
        row = top
        bottom = min(top + cut.tile, stop)
        while row < bottom:
            end = min(cut.offsets[s + 1] - cut.first, bottom)
            scale = cast(1 / divisor(float(length(cut, s)), roots, 1.0), dy)
            if width <= LANES and not present(mask):
                prefetch(dy, s, AHEAD)
                _repeat_narrow(load(dy, s, 0) * scale, (row - top) * width, (end - top) * width, width, tile)
            else:
                c = 0
                while c < width:
                    prefetch(dy, s, c + AHEAD)
                    store_whole(choices, 1, c, load(dy, s, c) * scale)
                    c = hidden(c + LANES)
                _repeat(as_bits(choices), mask, (row, end), (row - top) * width, width, as_bits(tile))
            row = end
            if end == cut.offsets[s + 1] - cut.first:
                s += 1
        _copy_out(as_bits(tile), (bottom - top) * width, as_bits(flat), top * width)
