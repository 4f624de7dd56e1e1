"""Holds one tensor against another, in bounded memory.

The default atol is known only once all of the expected tensor has been seen. So a first pass notes how large an atol
each window would need, and a second one looks closely at those that need more than it turns out to be.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opcli.checks.magnitude import SHORTEST_ROW, Magnitudes
from opcli.checks.windows import Windows, pieces
from opcli.host import Array, DType, Shape, is_float, widened
from opcli.kernels import HUGE
from opcli.storage.source import Source

WORST = 5
RTOLS = {8: 1e-10, 4: 1e-5, 2: 1e-2}
FORMATS = {"float64": (53, -1021), "float32": (24, -125), "float16": (11, -13), "bfloat16": (8, -125)}
"""Binary digits, and the exponent of the smallest normal number, as `frexp` gives it."""
EDGES = (1, 10, 100, 1e3, 1e4, 1e5, math.inf)
BINS = ("within", "1–10×", "10–100×", "100–1e3×", "1e3–1e4×", "1e4–1e5×", "beyond", "must be equal")


def is_stand_in(values: Array, dtype: DType) -> Array:
    """±1e20, as rounded to `dtype` or on its way through float32."""
    return np.abs(np.abs(values) - HUGE) <= HUGE * (4e-3 if dtype.itemsize == 2 else 1e-7)


class Tolerance(NamedTuple):
    """What the user gave, and the tolerance of each entry where that is known. The user's figures come first."""

    rtol: float | None = None
    atol: float | None = None
    each: Source | None = None


DEFAULT = Tolerance()


@dataclass
class Mismatch:
    position: list[int]
    actual: Any
    expected: Any
    excess: float
    """The error in units of the tolerance."""


@dataclass
class Verdict:
    name: str
    shape: Shape
    problem: str = ""
    """Why the two could not be compared."""
    entries: int = 0
    mismatches: int = 0
    rtol: float = 0.0
    atol: float = 0.0
    basis: str = "equal values"
    """How the tolerance came about."""
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    max_excess: float | None = None
    """With a tolerance for each entry, the largest error in units of it."""
    worst: list[Mismatch] = field(default_factory=list)
    histogram: dict[str, int] = field(default_factory=dict)
    """Entries by their error in units of the tolerance."""

    @property
    def passed(self) -> bool:
        return not self.problem and not self.mismatches

    def explanation(self) -> str:
        if self.problem:
            return self.problem
        worst = self.worst[0]
        return (
            f"{self.mismatches:,} of {self.entries:,} entries differ; the worst is at {worst.position}: "
            f"{worst.actual!s}, where {worst.expected!s} is expected"
        )


def _errors(actual: Array, expected: Array) -> Array:
    """|a − e|. It is 0 for equal infinities and for two NaN, and infinite if only one side is finite."""
    if not is_float(expected.dtype):
        differs = (actual != expected) | (actual.astype(expected.dtype) != expected)  # 2^60 + 1 is 2^60 as a float
        if is_float(actual.dtype):
            return np.where(differs, np.fmax(np.abs(actual - expected), np.finfo("f4").tiny), 0)
        gaps = actual.astype("u8") - expected.astype("u8")  # exact, where floats would round
        return np.where(actual > expected, gaps, -gaps).astype("f8")
    error = np.subtract(actual, expected)
    if not np.abs(error, out=error).max() < math.inf:
        agrees = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        error[~np.isfinite(error)] = math.inf
        error[agrees] = 0
    return error


def _measure(actual: Array, expected: Array, rtol: float, coarser: DType | None) -> list[float]:
    """The atol that these entries need, and their largest errors: absolute, relative and in ULP."""
    error = _errors(actual, expected)
    if not (largest := error.max()):
        return [0, 0, 0, 0]
    size = np.abs(expected, dtype=error.dtype)
    is_finite = largest < math.inf
    if not is_finite:
        error[error == math.inf] = 0
    work = error / size
    relative = np.fmax.reduce(work)
    relative = relative if relative < math.inf else work.max(initial=0, where=work < math.inf)
    needed = np.fmax.reduce(np.subtract(error, np.multiply(size, rtol, out=work), out=work)) if is_finite else math.inf
    ulp = 0.0
    if coarser is not None:
        digits, lowest = FORMATS[coarser.name]
        bits = size.view(f"i{size.itemsize}")
        bits &= np.array(math.inf, size.dtype).view(bits.dtype)  # leaves the power of two below each size
        ulp = float(
            np.fmax.reduce(np.divide(error, np.maximum(size, 2.0 ** (lowest - 1), out=size), out=work))
        ) * 2.0 ** (digits - 1)
    return [needed, largest if is_finite else error.max(), relative, ulp]


class _Comparison:
    def __init__(self, verdict: Verdict, actual: Source, expected: Source, tolerance: Tolerance) -> None:
        self.verdict = verdict
        self.sources = (actual, expected)
        self.magnitudes: Magnitudes | None = None
        floats = [source.dtype for source in self.sources if is_float(source.dtype)]
        self.coarser = min(floats, key=lambda dtype: FORMATS[dtype.name]) if is_float(expected.dtype) else None
        self.each = tolerance.each if tolerance.rtol is tolerance.atol is None else None
        if self.each:
            verdict.basis = "what rounding can explain, for each entry"
        elif self.coarser:
            verdict.rtol = RTOLS[self.coarser.itemsize] if tolerance.rtol is None else tolerance.rtol
            verdict.atol = tolerance.atol or 0.0
            verdict.basis = f"rtol {verdict.rtol:.2g}" + (
                f", atol {verdict.atol:.2g} as given" if tolerance.atol is not None else ""
            )
        self.follows_data = bool(self.coarser) and not self.each and tolerance.atol is None

    def screen(self, windows: Windows) -> list[float]:
        """The atol that each window needs. The errors go into the verdict."""
        verdict = self.verdict
        needs = []
        for number in range(len(windows)):
            arrays = _, expected = windows.read(number)
            found = windows.map(partial(_measure, rtol=verdict.rtol, coarser=self.coarser), arrays)
            needed, *errors = map(float, np.fmax.reduce(found))
            verdict.max_abs, verdict.max_rel, verdict.max_ulp = map(
                max, errors, (verdict.max_abs, verdict.max_rel, verdict.max_ulp)
            )
            needs.append(needed)
            if self.follows_data and (len(windows) > 1 or needed > 0):
                self.magnitudes = self.magnitudes or Magnitudes()
                self.magnitudes.add(*Magnitudes.sample(expected))
        if self.follows_data:
            median = self.magnitudes.median() if self.magnitudes else 0.0
            verdict.atol = verdict.rtol * median
            if median:
                verdict.basis += f", atol {verdict.atol:.2g} = rtol × the median magnitude (or the row's, if larger)"
        return needs

    def _allowed(self, expected: Array, error: Array, row: int) -> Array:
        allowed = np.nan_to_num(self.verdict.rtol * np.abs(expected, dtype="f8"), posinf=0) + self.verdict.atol
        if self.magnitudes and row >= SHORTEST_ROW:
            rows = np.flatnonzero((error > allowed).reshape(-1, row).any(1))
            medians = self.magnitudes.row_medians(expected.reshape(-1, row)[rows])
            allowed.reshape(-1, row)[rows] += np.maximum(self.verdict.rtol * medians - self.verdict.atol, 0)[:, None]
        return allowed

    def _excesses(self, windows: Windows, wanted: list[int]) -> Iterator[tuple[int, Array, Array, Array]]:
        """For each piece of these windows: its first entry, its values, and their errors in units of the tolerance."""
        for number in wanted:
            arrays = windows.read(number)
            row = windows.shape[-1] if len(windows.shape) > 1 and len(arrays[0]) % windows.shape[-1] == 0 else 1
            for part in pieces(len(arrays[0]), row):
                actual, expected, *each = (widened(array[part]) for array in arrays)
                error = _errors(actual, expected).astype("f8")
                excess = np.minimum(
                    error / (each[0] if each else self._allowed(expected, error, row)), np.finfo("f8").max
                )
                excess[(error == math.inf) | ((self.coarser is None) & (excess > 1))] = math.inf
                excess[(error == 0) | (each[0] == math.inf if each else False)] = 0
                yield windows.first(number) + part.start, actual, expected, excess

    def look_closely(self, windows: Windows, wanted: list[int], row_number: Callable[[int], int]) -> None:
        verdict = self.verdict
        counts = np.zeros(len(BINS), np.int64)
        for first, actual, expected, excess in self._excesses(windows, wanted):
            if self.each:
                verdict.max_excess = max(verdict.max_excess or 0, float(excess.max()))
            bad = np.flatnonzero(excess > 1)
            counts += np.bincount(np.searchsorted(EDGES, excess[bad]) + np.isinf(excess[bad]), minlength=len(BINS))
            if len(verdict.worst) == WORST:
                bad = bad[excess[bad] > verdict.worst[-1].excess]
            for k in bad[np.argsort(-excess[bad], kind="stable")[:WORST]]:
                position = [int(i) for i in np.unravel_index(first + k, windows.shape)]
                position[:1] = map(row_number, position[:1])
                verdict.worst.append(Mismatch(position, actual[k], expected[k], float(excess[k])))
            verdict.worst = sorted(verdict.worst, key=lambda mismatch: -mismatch.excess)[:WORST]
        verdict.mismatches = int(counts.sum())
        counts[0] = verdict.entries - verdict.mismatches
        verdict.histogram = dict(zip(BINS, counts.tolist(), strict=True)) if verdict.mismatches else {}


def compare_tensors(
    name: str, actual: Source, expected: Source, tolerance: Tolerance = DEFAULT, row_number: Callable[[int], int] = int
) -> Verdict:
    """`row_number` renumbers rows for the report."""
    verdict = Verdict(name, expected.shape, entries=math.prod(expected.shape))
    if actual.shape != expected.shape:
        verdict.problem = f"the shape is {list(actual.shape)}, and {list(expected.shape)} is expected"
        return verdict
    comparison = _Comparison(verdict, actual, expected, tolerance)
    flipped = (actual.transposed(), expected.transposed())
    windows = Windows(flipped[0], flipped[1]) if flipped[0] and flipped[1] else Windows(actual, expected)
    needs = comparison.screen(windows)
    if wanted := [number for number, needed in enumerate(needs) if needed > verdict.atol]:
        close = Windows(actual, expected, *filter(None, [comparison.each]))
        with np.errstate(all="ignore"):
            comparison.look_closely(close, list(range(len(close))) if all(flipped) else wanted, row_number)
    actual.verify()
    expected.verify()
    return verdict
