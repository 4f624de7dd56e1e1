"""The levels of a ragged tensor's LoD. A stored one is streamed like any tensor, since it too grows with the file."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import INT64, Array
from opcli.kernels import Fault
from opcli.kernels.launch import HOST, Launcher
from opcli.kernels.primitives import Matrix, rank, team
from opcli.storage.convert import convert, is_usable
from opcli.storage.source import Source, check_written
from opcli.storage.spelling import Form

WINDOW = 1 << 20  # offsets
RUN = 256  # offsets
OFFSETS = Form.OFFSETS


class Sequences:
    """One level: it cuts rows, or the sequences of the next level, into sequences."""

    sequences: int

    def _windows(self, size: int) -> Iterator[tuple[int, Array]]:
        raise NotImplementedError

    def windows(self, size: int = WINDOW, within: range | None = None) -> Iterator[tuple[int, Array]]:
        """(first sequence, offsets) for up to `size` sequences at a time. Neighbours share an offset."""
        for first, offsets in self._windows(size):
            if within is None:
                yield first, offsets
            elif first >= within.stop:
                return
            elif first + len(offsets) - 1 > within.start:
                yield max(first, within.start), offsets[max(within.start - first, 0) : within.stop - first + 1]


def evenly(sequences: int, length: int, first: int = 0) -> Array:
    """The offsets of sequences of one length, from the sequence `first` on."""
    if length == 0:
        return np.zeros(sequences + 1, INT64)
    return np.arange(first * length, (first + sequences + 1) * length, length)


class Regular(Sequences):
    """Sequences of one length, as in a padded batch."""

    def __init__(self, sequences: int, length: int) -> None:
        self.sequences = sequences
        self.length = length

    def _windows(self, size: int) -> Iterator[tuple[int, Array]]:
        for start in range(0, max(self.sequences, 1), size):
            yield start, evenly(min(size, self.sequences - start), self.length, start)


def as_offsets(values: Array, form: Form, start: int, end: int) -> Array:
    """Lengths or starts as the offsets of sequences that lie between `start` and `end`."""
    offsets = np.empty(len(values) + 1, INT64)
    if form is Form.LENGTHS:
        offsets[0] = start
        offsets[1:] = values
        return np.add.accumulate(offsets, out=offsets)
    offsets[:-1] = values
    offsets[-1] = end
    return offsets


def count_sequences(level: Any, form: Form) -> int:
    """The sequences of a stored level, or −1 if it has the shape of none."""
    count = math.prod(shape := level.shape)
    if len(shape) > 1 and sum(size != 1 for size in shape) > 1:
        return -1
    return count - 1 if form is OFFSETS else count


def check_offsets(i: int, offsets: Matrix, total: int) -> bool:
    """Over runs of RUN offsets."""
    last = len(offsets) - 1
    bad = offsets[0] != 0 or offsets[last] != total
    for at in range(i * RUN + rank(), min((i + 1) * RUN, last), team()):
        bad |= offsets[at + 1] < offsets[at]
    return bad


def held_levels(levels: Sequence[tuple[Any, Form]], rows: int, launcher: Launcher, is_checked: bool) -> list[Any]:
    """Arrays of any type and form as offsets that kernels take. Bad ones raise `Fault`: see `checked_levels`.

    If `is_checked`, the job's own kernels check the last level.
    """
    found: list[Any] = []
    total = rows
    for level, form in levels[::-1]:
        if level.ndim != 1 or not is_usable(level, INT64):
            if count_sequences(level, form) < 0:
                raise Fault(0)
            level = convert(level.reshape(math.prod(level.shape), 1), INT64, "", level.shape).reshape(-1)
        if form is not OFFSETS:
            level = as_offsets(np.asarray(level), form, 0, total)
        if (sequences := len(level) - 1) < 0:
            raise Fault(0)
        if found or not is_checked:
            device = launcher if launcher.module == "cpu" or type(level) is not np.ndarray else HOST
            device.run(check_offsets, sequences // RUN + 1, 8 * RUN, level, total, team=device.team_for(RUN))
        found.insert(0, level)
        total = sequences
    return found


class Offsets(Sequences):
    """A stored level, which must cut `total` things into sequences."""

    def __init__(self, source: Source, form: Form, total: int) -> None:
        if sum(size != 1 for size in source.shape) > 1:
            raise InputError(
                f"{source.label} has the shape {list(source.shape)}, but offsets are one row or one column. "
                "Save each level apart, as X@LOD0, X@LOD1, ..."
            )
        check_written(source)
        self.source = source.merged(len(source.shape))
        self.label = source.label
        self.form = form
        self.total = total
        self.sequences = count_sequences(self.source, form)
        if self.sequences < 0:
            raise InputError(f"{self.label} is empty, but LoD offsets begin with 0")

    def _read(self, start: int, stop: int) -> Array:
        rows = np.asarray(self.source.read(start, stop)).reshape(-1, 1)
        return convert(rows, INT64, self.label, (self.source.rows,), start).ravel()

    def _windows(self, size: int) -> Iterator[tuple[int, Array]]:
        reached = 0
        for start in range(0, max(self.sequences, 1), size):
            stop = min(start + size, self.sequences)
            values = self._read(start, stop if self.form is Form.LENGTHS else min(stop + 1, self.source.rows))
            offsets = values if len(values) > stop - start else as_offsets(values, self.form, reached, self.total)
            reached = int(offsets[-1])
            yield start, offsets

    def _hint(self, owner: str) -> str:
        values = self._read(0, min(self.source.rows, WINDOW))
        total = self.total
        rises_from_0 = len(values) > 0 and values[0] == 0 and bool((np.diff(values) >= 0).all())
        if self.form is Form.LENGTHS:
            if rises_from_0 and values[-1] == total:
                return f". These look like offsets: name them {owner}@LOD0"
            padded = ". This looks like a padded batch, and lengths do not say which side is padded: give a Mask [B, T]"
            return padded if self.sequences == total else ""
        if self.form is Form.OFFSETS and rises_from_0 and values[-1] < total:
            return f". If these are the starts of the sequences, without the last end, name them {owner}_starts"
        if values.sum() == total:
            return f". These look like lengths: name them {owner}_lengths"
        is_one_based = len(values) > 0 and values[0] == 1 and values[-1] == total + 1
        return ". They look 1-based: subtract 1" if is_one_based else ""

    def _problem(self, counted: str) -> str:
        is_lengths = self.form is Form.LENGTHS
        for start, offsets in self.windows():
            if start == 0 and offsets[0] != 0:
                return f"[0] is {offsets[0]}, but LoD offsets begin with 0" if self.source.rows else " is empty"
            if (falls := offsets[1:] < offsets[:-1]).any():
                at = start + int(falls.argmax())
                before, after = offsets[at - start : at - start + 2].tolist()
                if is_lengths:
                    return f"[{at}] is {after - before}, which is no length"
                if at + 1 == self.source.rows:
                    return f"[{at}] is {before}, beyond the {self.total} {counted}"
                return f"[{at + 1}] is {after}, after {before}, but LoD offsets never fall"
        if offsets[-1] == self.total:
            return ""
        reach = "adds up to" if is_lengths else "ends at"
        return f" {reach} {offsets[-1]}, but the LoD must cover all {self.total} {counted}"

    def check(self, owner: str, counted: str) -> None:
        """The offsets start at 0, never fall, and end at the total."""
        problem = self._problem(counted)
        self.source.verify()
        if problem:
            raise InputError(f"{self.label}{problem}{self._hint(owner)}")

    def require_equal(self, other: "Offsets") -> None:
        pairs = zip(self.windows(), other.windows(), strict=False)
        if self.sequences != other.sequences or not all(np.array_equal(ours[1], theirs[1]) for ours, theirs in pairs):
            raise InputError(f"{other.label} and {self.label} cut the same rows into different sequences")


def checked_levels(owner: str, rows: int, stored: Sequence[tuple[Source, Form]]) -> list[Offsets]:
    """A LoD over `rows`, outermost level first."""
    levels: list[Offsets] = []
    for source, form in reversed(stored):
        level = Offsets(source, form, levels[0].sequences if levels else rows)
        if source.has_values:
            level.check(owner, f"sequences of {levels[0].label.rpartition(': ')[2]}" if levels else f"rows of {owner}")
        levels.insert(0, level)
    return levels
