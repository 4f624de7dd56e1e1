"""What one tensor holds, found in one streamed pass."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opcli.checks.tolerance import is_stand_in
from opcli.checks.windows import Windows, pieces
from opcli.host import Array, is_float, widened
from opcli.kernels import HUGE
from opcli.storage.offsets import Offsets
from opcli.storage.source import Source


@dataclass
class Statistics:
    """The extremes and the mean are of the finite values."""

    min: Any = None
    max: Any = None
    mean: float | None = None
    nan: int = 0
    inf: int = 0


@dataclass
class Lengths:
    name: str
    sequences: int
    shortest: int = 0
    longest: int = 0
    mean: float = 0.0
    histogram: dict[str, int] = field(default_factory=dict)
    """Sequences by length: 0, 1, 2–3, 4–7, ..."""


def _summary(values: Array) -> tuple[Statistics, int]:
    """The statistics of some values, and how many of them are finite."""
    found = Statistics()
    found.min = values.min()
    found.max = values.max()
    if not (math.isfinite(found.min) and math.isfinite(found.max)):
        found.nan = int(np.isnan(values).sum())
        found.inf = int(np.isinf(values).sum())
        values = values[np.isfinite(values)]
        if len(values) == 0:
            return found, 0
        found.min = values.min()
        found.max = values.max()
    if max(-float(found.min), float(found.max)) > 1e30:  # their sum might overflow
        found.mean = float((values / np.float64(len(values))).sum())
    else:
        found.mean = float(values.sum(dtype=None if is_float(values.dtype) else "f8")) / len(values)
    return found, len(values)


def statistics(source: Source) -> Statistics:
    windows = Windows(source.transposed() or source)
    parts = [part for number in range(len(windows)) for part in windows.map(_summary, windows.read(number))]
    source.verify()
    found = Statistics(nan=sum(part.nan for part, _ in parts), inf=sum(part.inf for part, _ in parts))
    if total := sum(count for _, count in parts):
        finite = [pair for pair in parts if pair[1]]
        found.min = min(part.min for part, _ in finite)
        found.max = max(part.max for part, _ in finite)
        found.mean = math.fsum((part.mean or 0) * (count / total) for part, count in finite)
    return found


def first_bad(source: Source, masked: bool) -> tuple[list[int], Any] | None:
    """The position and value of the first NaN, infinity or ±1e20. If `masked`, −1e20 is an ordinary value."""
    windows = Windows(source)
    for number in range(len(windows) if is_float(source.dtype) else 0):
        (window,) = windows.read(number)
        for part in pieces(len(window)):
            values = widened(window[part])
            if values.min() > -HUGE / 2 and values.max() < HUGE / 2:
                continue
            with np.errstate(invalid="ignore"):
                bad = ~np.isfinite(values) | (
                    is_stand_in(values.astype("f8"), source.dtype) & ((values > 0) | (not masked))
                )
            if bad.any():
                source.verify()
                position = np.unravel_index(windows.first(number) + part.start + int(bad.argmax()), source.shape)
                return [int(i) for i in position], values[bad.argmax()]
    source.verify()
    return None


def lengths(name: str, level: Offsets) -> Lengths:
    found = Lengths(name, level.sequences, 2**63 if level.sequences else 0)
    counts = np.zeros(65, np.int64)
    for _, offsets in level.windows() if level.sequences else ():
        sizes: Array = np.diff(offsets)
        found.shortest = min(found.shortest, int(sizes.min()))
        found.longest = max(found.longest, int(sizes.max()))
        found.mean = int(offsets[-1]) / level.sequences
        counts += np.bincount(np.frexp(sizes)[1], minlength=len(counts))
    used = np.flatnonzero(counts).tolist()
    for bits in range(used[0], used[-1] + 1) if used else ():
        found.histogram[str(bits) if bits < 2 else f"{1 << bits - 1}–{(1 << bits) - 1}"] = int(counts[bits])
    return found


def sequence_of(row: int, levels: list[Offsets]) -> list[int]:
    """The sequence that holds `row`, at each level from the outermost."""
    path: list[int] = []
    for level in reversed(levels):
        start, offsets = next((start, offsets) for start, offsets in level.windows() if offsets[-1] > row)
        row = start + int(np.searchsorted(offsets, row, "right")) - 1
        path.insert(0, row)
    return path
