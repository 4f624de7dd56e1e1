"""One level of a LoD. It is streamed like any tensor, since it too grows with the file."""

from collections.abc import Iterator

import numpy as np

from opcli.engine.convert import INT64, convert
from opcli.errors import InputError
from opcli.host import Array
from opcli.storage.source import Source
from opcli.storage.spelling import Form

WINDOW = 1 << 20  # offsets


class Level:
    sequences: int

    def windows(self, size: int = WINDOW) -> Iterator[tuple[int, Array]]:
        """(first sequence, offsets) for up to `size` sequences at a time. Neighbours share an offset."""
        raise NotImplementedError


class Regular(Level):
    """Sequences of one length, as in a padded batch."""

    def __init__(self, sequences: int, length: int) -> None:
        self.sequences, self.length = sequences, length

    def windows(self, size: int = WINDOW) -> Iterator[tuple[int, Array]]:
        for start in range(0, max(self.sequences, 1), size):
            yield start, np.arange(start, min(start + size, self.sequences) + 1) * self.length


class Offsets(Level):
    """A stored level, which must cut `total` things into sequences."""

    def __init__(self, source: Source, form: Form, total: int) -> None:
        if sum(size != 1 for size in source.shape) > 1:
            raise InputError(
                f"{source.label} has the shape {list(source.shape)}, but offsets are one row or one column. "
                "Save each level apart, as X@LOD0, X@LOD1, ..."
            )
        self.source, self.label, self.form, self.total = source.merged(len(source.shape)), source.label, form, total
        self.sequences = self.source.rows - (form is Form.OFFSETS)
        if self.sequences < 0:
            raise InputError(f"{self.label} is empty, but LoD offsets begin with 0")

    def _read(self, start: int, stop: int) -> Array:
        rows = np.asarray(self.source.read(start, stop)).reshape(-1, 1)
        return convert(rows, INT64, self.label, (self.source.rows,), start).ravel()

    def windows(self, size: int = WINDOW) -> Iterator[tuple[int, Array]]:
        reached = 0
        for start in range(0, max(self.sequences, 1), size):
            stop = min(start + size, self.sequences)
            if self.form is Form.LENGTHS:
                offsets = np.append(reached, self._read(start, stop)).cumsum()
                reached = offsets[-1]
            else:
                offsets = self._read(start, min(stop + 1, self.source.rows))
            yield start, offsets if len(offsets) > stop - start else np.append(offsets, self.total)

    def _hint(self, owner: str) -> str:
        values, total, hints = self._read(0, min(self.source.rows, WINDOW)), self.total, []
        rises_from_0 = len(values) > 0 and values[0] == 0 and bool((np.diff(values) >= 0).all())
        if self.form is Form.LENGTHS:
            if rises_from_0 and values[-1] == total:
                return f". These look like offsets: name them {owner}@LOD0"
            padded = ". This looks like a padded batch, and lengths do not say which side is padded: give a Mask [B, T]"
            return padded if self.sequences == total else ""
        if self.form is Form.OFFSETS and rises_from_0 and values[-1] < total:
            hints.append(f"If these are the starts of the sequences, without the last end, name them {owner}_starts")
        elif values.sum() == total:
            hints.append(f"These look like lengths: name them {owner}_lengths")
        elif len(values) and values[0] == 1 and values[-1] == total + 1:
            hints.append("They look 1-based: subtract 1")
        return "".join(f". {hint}" for hint in hints)

    def check(self, owner: str, counted: str) -> None:
        """The offsets start at 0, never fall, and end at the total."""
        problem, last, is_lengths = "", 0, self.form is Form.LENGTHS
        for start, offsets in self.windows():
            falls, last = offsets[1:] < offsets[:-1], int(offsets[-1])
            if start == 0 and offsets[0] != 0:
                problem = f"[0] is {offsets[0]}, but LoD offsets begin with 0" if self.source.rows else " is empty"
            elif falls.any():
                at = start + int(falls.argmax())
                before, after = offsets[at - start : at - start + 2].tolist()
                problem = f"[{at + 1}] is {after}, after {before}, but LoD offsets never fall"
                problem = f"[{at}] is {after - before}, which is no length" if is_lengths else problem
                problem = (
                    f"[{at}] is {before}, beyond the {self.total} {counted}"
                    if at + 1 == self.source.rows and not is_lengths
                    else problem
                )
            if problem:
                break
        self.source.verify()
        if not problem and last != self.total:
            reach = "adds up to" if is_lengths else "ends at"
            problem = f" {reach} {last}, but the LoD must cover all {self.total} {counted}"
        if problem:
            raise InputError(f"{self.label}{problem}{self._hint(owner)}")

    def require_equal(self, other: "Offsets") -> None:
        pairs = zip(self.windows(), other.windows(), strict=False)
        if self.sequences != other.sequences or not all(np.array_equal(ours[1], theirs[1]) for ours, theirs in pairs):
            raise InputError(f"{other.label} and {self.label} cut the same rows into different sequences")


def checked_levels(owner: str, rows: int, stored: list[tuple[Source, Form]]) -> list[Offsets]:
    """A LoD over `rows`, outermost level first."""
    levels: list[Offsets] = []
    for source, form in reversed(stored):
        level = Offsets(source, form, levels[0].sequences if levels else rows)
        level.check(owner, f"sequences of {levels[0].label.rpartition(': ')[2]}" if levels else f"rows of {owner}")
        levels.insert(0, level)
    return levels
