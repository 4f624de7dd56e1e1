"""The CPU's loop for the gradient of SUM, AVERAGE and SQRT."""

from typing import NamedTuple

from opcli.kernels import LANES
from opcli.kernels.primitives import Matrix, cast, load, load_whole, present, store_whole, stream, until_aligned
from opcli.kernels.scalars import last_at_most
from opcli.ops.sequence_pool.rows import Cut, divisor, length


class Streamed(NamedTuple):
    flat: Matrix
    """The gradient as one row."""
    tile: Matrix
    """`cut.tile` rows at a time are laid out here, with a vector to spare, and go on past the cache."""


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
            for c in range(0, width, LANES):
                if c and c + LANES > width:  # overlap the columns before, since spilling over would spoil a row
                    c = width - LANES
                slope = load(dy, s, c) * scale
                for r in range(row, end):
                    store_whole(
                        tile, 0, (r - top) * width + c, cast(0, dy) if present(mask) and mask[r, 0] == 0 else slope
                    )
            row = end
            if end == cut.offsets[s + 1] - cut.first:
                s += 1
        base = top * width
        count = (bottom - top) * width
        at = min(until_aligned(flat, 0, base), count)
        for k in range(at):
            flat[0, base + k] = tile[0, k]
        while at + LANES <= count:
            stream(flat, 0, base + at, load_whole(tile, 0, at))
            at += LANES
        for k in range(at, count):
            flat[0, base + k] = tile[0, k]
