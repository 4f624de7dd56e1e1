"""One level of a LoD. It is streamed like any tensor, since it too grows with the file."""

from collections.abc import Iterator

import numpy as np

from opcli.engine.convert import INT64, convert
from opcli.errors import InputError
from opcli.host import Array
from opcli.storage.source import ArraySource, Source

WINDOW = 1 << 20  # offsets


def as_column(source: Source) -> Source:
    """A tensor that was saved as one row, as a column."""
    column = ArraySource(source.label, source.whole().reshape(-1))
    source.verify()
    column.files = source.files
    return column


class Offsets:
    def __init__(self, source: Source, lengths: bool) -> None:
        if sum(size != 1 for size in source.shape) > 1:
            raise InputError(
                f"{source.label} has the shape {list(source.shape)}, but offsets are one row or one column. "
                "Save each level apart, as X@LOD0, X@LOD1, ..."
            )
        self.source = source if source.width == 1 else as_column(source)
        self.label, self.lengths = source.label, lengths
        self.sequences = self.source.rows - (not lengths)
        if self.sequences < 0:
            raise InputError(f"{self.label} is empty, but LoD offsets begin with 0")

    def _read(self, start: int, stop: int) -> Array:
        rows = self.source.read(start, stop).reshape(-1, 1)
        return convert(rows, INT64, self.label, (self.source.rows,), start).ravel()

    def windows(self, size: int = WINDOW) -> Iterator[tuple[int, Array]]:
        """(first sequence, offsets) for up to `size` sequences at a time. Neighbours share an offset."""
        reached = 0
        for start in range(0, max(self.sequences, 1), size):
            stop = min(start + size, self.sequences)
            if self.lengths:
                offsets = np.append(reached, self._read(start, stop)).cumsum()
                offsets.flags.writeable, reached = False, offsets[-1]
            else:
                offsets = self._read(start, stop + 1)
            yield start, offsets

    def _hint(self, total: int) -> str:
        values = self._read(0, min(self.source.rows, WINDOW))
        if self.lengths:
            if len(values) > 1 and values[0] == 0 and values[-1] == total:
                return ". These look like offsets: name them X@LOD0"
            padded = ". This looks like a padded batch: save np.concatenate([x[:n] for x, n in zip(X, lengths)]) as X"
            return padded if self.sequences == total else ""
        if values.sum() == total:
            return ". These look like lengths: name them X_lengths, or bind them with --input X_lengths=..."
        return ". They look 1-based: subtract 1" if values[0] == 1 and values[-1] == total + 1 else ""

    def check(self, total: int, counted: str) -> None:
        """The offsets start at 0, never fall, and end at `total`."""
        problem, last = "", 0
        for start, offsets in self.windows():
            falls, last = offsets[1:] < offsets[:-1], int(offsets[-1])
            if start == 0 and offsets[0] != 0:
                problem = f"[0] is {offsets[0]}, but LoD offsets begin with 0"
            elif falls.any():
                at = int(falls.argmax())
                before, after = offsets[at : at + 2].tolist()
                problem = f"[{start + at + 1}] is {after}, after {before}, but LoD offsets never fall"
                problem = f"[{start + at}] is {after - before}, which is no length" if self.lengths else problem
            if problem:
                break
        self.source.verify()
        if not problem and last != total:
            problem = (
                f" {'adds up to' if self.lengths else 'ends at'} {last}, but the LoD must cover all {total} {counted}"
            )
        if problem:
            raise InputError(f"{self.label}{problem}{self._hint(total)}")
