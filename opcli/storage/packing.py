"""Finds the documents of packed rows from their position ids."""

from collections.abc import Iterator

import numpy as np

from opcli.host import INT64, Array, widened
from opcli.storage.offsets import WINDOW, Sequences
from opcli.storage.source import Source, flat


def _falls(positions: Source, mask: Source | None, offsets: Array) -> Iterator[Array]:
    """The rows whose position does not rise above that of the last row in the mask, in the same sequence."""
    rows = np.empty(0, INT64)
    values = np.empty(0)
    for start in range(int(offsets[0]), int(offsets[-1]), WINDOW):
        stop = min(start + WINDOW, int(offsets[-1]))
        live = np.flatnonzero(np.asarray(mask.read(start, stop))) if mask else np.arange(stop - start)
        rows = np.concatenate([rows[-1:], live + start])
        values = np.concatenate([values[-1:], widened(np.asarray(positions.read(start, stop)))[live]])
        at = np.flatnonzero(values[1:] <= values[:-1])
        yield rows[at + 1][offsets.searchsorted(rows[at], "right") == offsets.searchsorted(rows[at + 1], "right")]


def documents(positions: Source, mask: Source | None, sequences: Sequences, always: bool) -> Array | None:
    """The sequences' offsets, and one wherever the positions fall back; or None if none does, unless `always`."""
    positions = flat(positions)
    falls: list[Array] = []
    for _, offsets in sequences.windows():
        falls += (found for found in _falls(positions, mask and flat(mask), offsets) if len(found))
    positions.verify()
    if not (falls or always):
        return None
    return np.sort(np.concatenate([[0], *falls, *(offsets[1:] for _, offsets in sequences.windows())]))
