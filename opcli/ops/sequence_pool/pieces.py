"""Cuts the sequences that are long, or that cross the edge of a block, into pieces of equal size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opcli.host import Array, distinct
from opcli.ops.job import Block


class Pieces(NamedTuple):
    sequences: Array  # within the block
    groups: Array  # sequence k has the pieces groups[k]:groups[k + 1]
    begins: Array
    ends: Array

    def each(self) -> Iterator[tuple[int, slice]]:
        for k, sequence in enumerate(self.sequences):
            yield int(sequence), slice(self.groups[k], self.groups[k + 1])


def subdivide(sequences: Array, begins: Array, ends: Array, piece: int) -> Pieces:
    counts = -(-(ends - begins) // piece)
    groups = np.append(0, counts.cumsum())
    starts = np.repeat(begins - groups[:-1] * piece, counts) + np.arange(groups[-1]) * piece
    stops = np.minimum(starts + piece, np.repeat(ends, counts))
    starts.flags.writeable = stops.flags.writeable = False  # like offsets, so that one compiled kernel takes both
    return Pieces(sequences, groups, starts, stops)


def cut_into_pieces(block: Block, longest: int, piece: int) -> Pieces | None:
    offsets, rows = block.offsets, block.rows
    if len(rows) <= longest and not (block.continued or block.unfinished):
        return None
    # Every long sequence holds one of these rows, and a crossing one the first or the last.
    probes = np.append(np.arange(rows.start, rows.stop, longest), rows.stop - 1)
    found = np.searchsorted(offsets, probes, "right") - 1
    begins, ends = offsets[found], offsets[found + 1]
    found = found[(ends - begins > longest) | (begins < rows.start) | (ends > rows.stop)]
    if len(found) == 0:
        return None
    found = distinct(found)
    return subdivide(found, np.maximum(offsets[found], rows.start), np.minimum(offsets[found + 1], rows.stop), piece)
