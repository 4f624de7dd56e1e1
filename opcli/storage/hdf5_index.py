"""Where the chunks of a local HDF5 dataset lie in its file."""

import math
from array import array
from itertools import pairwise
from typing import Any

import numpy as np
from h5py import h5i

from opcli.host import INT64, Array, Shape
from opcli.storage.hdf5_filters import read_stored
from opcli.storage.hdf5_library import Library
from opcli.storage.raw import Bytes
from opcli.storage.scratch import Scratch

OFFSET, SIZE, SKIPPED = range(3)  # the columns of the index. A chunk that was never written has the size 0.
ROW_BYTES = 3 * INT64.itemsize
MOST_HELD = 1 << 19  # chunks; a longer index lies in a scratch file
BATCH = 1 << 15  # chunks that are listed or read at a time
PROBES = 5  # chunks of each batch that are held against the library's own reads


def _runs(numbers: Array, gap: int) -> list[slice]:
    """Runs of numbers that rise in steps of at most `gap`."""
    steps = np.diff(numbers)
    cuts = np.flatnonzero((steps < 1) | (steps > gap)) + 1
    return [slice(*pair) for pair in pairwise([0, *cuts.tolist(), len(numbers)])]


class ChunkIndex:
    """A row for each chunk, numbered in C order. Its memory does not grow with their number."""

    def __init__(self, library: Library, chunk: Shape, grid: Shape, data: Bytes) -> None:
        self._library = library
        self._chunk = chunk
        self._grid = grid
        self._data = data
        count = math.prod(grid)
        self._scratch = Scratch(f"the list of the chunks of {library.label}") if count > MOST_HELD else None
        self._held = np.zeros((0 if self._scratch else count, 3), INT64)
        user_block = h5i.get_file_id(library.dataset).get_create_plist().get_userblock()
        self._bases = list(dict.fromkeys((0, user_block)))
        """What the listed offsets may count from, which depends on the version of HDF5."""
        self._list()

    @property
    def is_usable(self) -> bool:
        """Some versions of HDF5 list other chunks than they read, for some layouts."""
        return bool(self._bases)

    def _list(self) -> None:
        width = len(self._grid) + 3
        batch = array("Q")

        def flush() -> None:
            if batch and self.is_usable:
                self._add(np.array(batch).view(INT64).reshape(-1, width))
            del batch[:]

        def note(info: Any) -> None:
            batch.extend((*info.chunk_offset, info.byte_offset, info.size, info.filter_mask))
            if len(batch) == BATCH * width:
                flush()

        self._library.dataset.chunk_iter(note)
        flush()

    def _agrees(self, base: int, corners: Array, stored: Array) -> bool:
        if (stored[:, OFFSET] + stored[:, SIZE] + base > self._data.size).any():
            return False
        for at in np.linspace(0, len(stored) - 1, min(len(stored), PROBES)).astype(int):
            offset, size, skipped = stored[at].tolist()
            listed = skipped, self._data.view(base + offset, size).tobytes()
            if listed != read_stored(self._library.dataset, tuple(corners[at].tolist())):
                return False
        return True

    def _add(self, listed: Array) -> None:
        corners = listed[:, :-3]
        stored = listed[:, -3:]
        positions, within = np.divmod(corners[:, ::-1] if self._library.reverse else corners, self._chunk)
        is_on_grid = listed.min() >= 0 and not within.any() and (positions < self._grid).all()
        self._bases = [base for base in self._bases if is_on_grid and self._agrees(base, corners, stored)]
        if not self.is_usable:
            return
        numbers = np.ravel_multi_index(tuple(positions.T), self._grid)
        if self._scratch is None:
            self._held[numbers] = stored
            return
        order = np.argsort(numbers, kind="stable")
        numbers, stored = numbers[order], stored[order]
        for run in _runs(numbers, 1):
            self._scratch.write(int(numbers[run.start]) * ROW_BYTES, stored[run])

    def rows(self, numbers: Array) -> Array:
        """The rows for these chunks, which ascend."""
        if self._scratch is None:
            found = self._held[numbers]
        else:
            found = np.empty((len(numbers), 3), INT64)
            for run in _runs(numbers, 8):
                first = int(numbers[run.start])
                last = int(numbers[run.stop - 1])
                found[run] = self._scratch.read(first * ROW_BYTES, (last + 1 - first, 3), INT64)[numbers[run] - first]
        found[:, OFFSET] += self._bases[0]
        return found
