"""What one tensor holds, found in one streamed pass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opcli.checks.tolerance import is_stand_in, widened
from opcli.engine.convert import is_float
from opcli.engine.offsets import Offsets
from opcli.host import Array
from opcli.kernels import HUGE
from opcli.storage.source import Source

WINDOW = 4 << 20  # bytes; the passes over one window then stay in the cache


@dataclass
class Statistics:
    """The extremes and the mean are of the finite values."""

    min: Any = None
    max: Any = None
    mean: float | None = None
    nan: int = 0
    inf: int = 0


@dataclass
class Level:
    name: str
    sequences: int
    shortest: int = 0
    longest: int = 0
    mean: float = 0.0
    histogram: dict[str, int] = field(default_factory=dict)
    """Sequences by length: 0, 1, 2–3, 4–7, ..."""


def statistics(source: Source) -> Statistics:
    found, count, mean = Statistics(), 0, 0.0
    for _, rows in source.windows(WINDOW):
        values = widened(rows)
        low, high = values.min(), values.max()
        if not (np.isfinite(low) and np.isfinite(high)):
            found.nan += int(np.isnan(values).sum())
            found.inf += int(np.isinf(values).sum())
            if (values := values[np.isfinite(values)]).size == 0:
                continue
            low, high = values.min(), values.max()
        found.min, found.max = (low, high) if count == 0 else (min(found.min, low), max(found.max, high))
        count += values.size
        large = max(-float(low), float(high)) > 1e300  # their sum would overflow
        part = float((values / count).sum() if large else values.sum(dtype="f8") / count)
        found.mean = mean = mean * (1 - values.size / count) + part
    return found


def first_bad(source: Source) -> tuple[list[int], Any] | None:
    """The position and value of the first NaN, infinity or ±1e20."""
    for start, rows in source.windows(WINDOW) if is_float(source.dtype) else ():
        values = widened(rows)
        if max(-values.min(), values.max()) < HUGE / 2:
            continue
        if (bad := ~np.isfinite(values) | is_stand_in(values.astype("f8"), source.dtype)).any():
            source.verify()
            at = int(bad.argmax())
            return [int(i) for i in np.unravel_index(start * source.width + at, source.shape)], values.flat[at]
    return None


def lengths(name: str, level: Offsets) -> Level:
    found, counts = Level(name, level.sequences, 2**63 if level.sequences else 0), np.zeros(65, np.int64)
    for _, offsets in level.windows() if level.sequences else ():
        sizes: Array = np.diff(offsets)
        found.shortest, found.longest = min(found.shortest, int(sizes.min())), max(found.longest, int(sizes.max()))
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
