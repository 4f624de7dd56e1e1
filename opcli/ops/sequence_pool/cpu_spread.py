"""The CPU's loop for the gradient of SUM, AVERAGE and SQRT."""

from typing import NamedTuple

from opcli.kernels import LANES
from opcli.kernels.primitives import (
    Matrix,
    Vector,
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
CACHED = 16 << 20  # bytes; a gradient up to this size is better left in the cache
SPARE = 4  # rows


class Streamed(NamedTuple):
    flat: Matrix
    """The gradient as one row."""
    tile: Matrix
    """`cut.tile` rows at a time are laid out here, with SPARE vectors after them."""


def _repeat_narrow(slope: Vector, begin: int, end: int, width: int, tile: Matrix) -> None:
    """SPARE rows at a time, so that most sequences take one turn. Later rows overwrite those that are too many."""
    at = begin
    while at < end:
        for k in range(SPARE):
            store_whole(tile, 0, at + k * width, slope)
        at = hidden(at + SPARE * width)


def spread(start: int, stop: int, mask: Matrix, cut: Cut, roots: int, dy: Matrix, out: Streamed) -> None:
    """Over rows of the gradient: each gets its sequence's `dy`, scaled."""
    flat, tile = out
    s = last_at_most(cut.offsets, len(dy), cut.first + start)
    width = dy.shape[1]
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
                for c in range(0, width, LANES):
                    if c and c + LANES > width:  # overlap the columns before, since spilling over would spoil a row
                        c = width - LANES
                    slope = load(dy, s, c) * scale
                    r = row
                    while r < end:
                        is_padding = present(mask) and mask[r] == 0
                        store_whole(tile, 0, (r - top) * width + c, cast(0, dy) if is_padding else slope)
                        r = hidden(r + 1)
            row = end
            if end == cut.offsets[s + 1] - cut.first:
                s += 1
        base = top * width
        count = (bottom - top) * width
        if flat.shape[1] * flat.itemsize <= CACHED:
            for at in range(0, count, LANES):
                store_first(flat, 0, base + at, load_whole(tile, 0, at), count - at)
            continue
        at = min(until_aligned(flat, 0, base), count)
        for k in range(at):
            flat[0, base + k] = tile[0, k]
        while at + LANES <= count:
            stream(flat, 0, base + at, load_whole(tile, 0, at))
            at += LANES
        for k in range(at, count):
            flat[0, base + k] = tile[0, k]
