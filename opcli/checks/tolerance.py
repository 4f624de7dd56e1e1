"""Holds one tensor against another, in bounded memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opcli.engine.convert import is_float
from opcli.host import Array, DType, Shape, memory
from opcli.kernels import HUGE
from opcli.storage.source import Source

ENTRIES = 1 << 16  # compared at a time
WORST = 5
RTOLS = {8: 1e-10, 4: 1e-5, 2: 1e-2}
FORMATS = {"float64": (53, -1021), "float32": (24, -125), "float16": (11, -13), "bfloat16": (8, -125)}
"""Binary digits, and the exponent of the smallest normal number, as `frexp` gives it."""
EDGES = (1, 10, 100, 1e3, 1e4, 1e5, math.inf)
BINS = ("equal", "within", "1–10×", "10–100×", "100–1e3×", "1e3–1e4×", "1e4–1e5×", "beyond", "must be equal")


def is_stand_in(values: Array, dtype: DType) -> Array:
    """±1e20, as rounded to `dtype` or on its way through float32."""
    return np.abs(np.abs(values) - HUGE) <= HUGE * (4e-3 if dtype.itemsize == 2 else 1e-7)


def widened(values: Array) -> Array:
    """In a type that NumPy computes in at full speed."""
    return values.astype("f4") if is_float(values.dtype) and values.dtype.itemsize == 2 else values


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
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    worst: list[Mismatch] = field(default_factory=list)
    histogram: dict[str, int] = field(default_factory=dict)
    """Entries by their error in units of the tolerance."""

    @property
    def passed(self) -> bool:
        return not self.problem and not self.mismatches


def root_mean_square(source: Source) -> float:
    """Of the finite values that are no stand-ins. Scaled, so that neither 1e200 nor 1e-200 is lost."""
    parts, count = [], 0
    for _, rows in source.windows(ENTRIES * source.dtype.itemsize):
        values = np.abs(rows.astype("f8").ravel())
        if not (largest := values.max()) < HUGE / 2:
            values = values[np.isfinite(values) & ~is_stand_in(values, source.dtype)]
            largest = values.max(initial=0)
        count += len(values)
        if largest:
            values /= largest
            parts.append((float(largest), math.sqrt(np.einsum("i,i", values, values))))
    return math.hypot(*(largest * (norm / math.sqrt(count)) for largest, norm in parts))


def _differing(actual: Array, expected: Array) -> Array:
    different = actual != expected
    if is_float(actual.dtype) and not is_float(expected.dtype):  # 2^60 + 1 is equal to 2^60 as a float
        different |= actual.astype(expected.dtype) != expected
    return np.flatnonzero(different)


def _measure(verdict: Verdict, actual: Array, expected: Array, coarser: DType | None) -> Array:
    """For entries that are not equal: note the largest errors, and return each in units of its tolerance."""
    if not is_float(actual.dtype) and not is_float(expected.dtype):
        gaps = actual.astype("u8") - expected.astype("u8")  # exact, where floats would round
        error = np.where(actual > expected, gaps, -gaps).astype("f8")
    else:
        error = np.abs(actual.astype("f8") - expected)
    size = np.abs(expected.astype("f8"))
    finite = np.isfinite(size) & np.isfinite(actual)
    verdict.max_abs = max(verdict.max_abs, error.max(initial=0, where=finite))
    verdict.max_rel = max(verdict.max_rel, (error / size).max(initial=0, where=finite & (size > 0)))
    if coarser is None:
        return np.full(len(error), math.inf)
    digits, lowest = FORMATS[coarser.name]
    exponent = np.where(size > 0, np.maximum(np.frexp(size)[1], lowest), lowest)
    verdict.max_ulp = max(verdict.max_ulp, np.ldexp(error, digits - exponent).max(initial=0, where=finite))
    excess = np.minimum(error / (verdict.rtol * size + verdict.atol), np.finfo("f8").max)
    return np.where(finite, excess, math.inf)


def compare_tensors(
    name: str,
    actual: Source,
    expected: Source,
    rtol: float | None = None,
    atol: float | None = None,
    scale: Source | None = None,
    row_number: Callable[[int], int] = int,
) -> Verdict:
    """`scale` stands in for `expected` in the default atol, and `row_number` renumbers rows for the report."""
    verdict = Verdict(name, expected.shape)
    if actual.shape != expected.shape:
        verdict.problem = f"the shape is {list(actual.shape)}, and {list(expected.shape)} is expected"
        return verdict
    floats = [source.dtype for source in (actual, expected) if is_float(source.dtype)]
    coarser = min(floats, key=lambda dtype: FORMATS[dtype.name]) if is_float(expected.dtype) else None
    counts = np.zeros(len(BINS), np.int64)
    verdict.entries, step = math.prod(expected.shape), max(ENTRIES // max(expected.width, 1), 1)
    memory.require(64 * expected.width, f"one row of {expected.label}")
    with np.errstate(all="ignore"):
        if coarser is not None:
            verdict.rtol = RTOLS[coarser.itemsize] if rtol is None else rtol
            verdict.atol = verdict.rtol * root_mean_square(scale or expected) if atol is None else atol
        for start in range(0, expected.rows if verdict.entries else 0, step):
            a, e = (widened(each.read(start, min(start + step, each.rows))).ravel() for each in (actual, expected))
            at = _differing(a, e)
            at = at[(a[at] == a[at]) | (e[at] == e[at])]  # NaN matches NaN
            excess = _measure(verdict, a[at], e[at], coarser)
            bad = np.flatnonzero(excess > 1)
            counts[:2] += len(e) - len(at), len(at) - len(bad)
            counts += np.bincount(np.searchsorted(EDGES, excess[bad]) + 1 + np.isinf(excess[bad]), minlength=len(BINS))
            for k in bad[np.argsort(-excess[bad], kind="stable")[:WORST]]:
                position = [int(i) for i in np.unravel_index(start * expected.width + at[k], expected.shape)]
                position[:1] = map(row_number, position[:1])
                verdict.worst.append(Mismatch(position, a[at[k]], e[at[k]], float(excess[k])))
            verdict.worst = sorted(verdict.worst, key=lambda mismatch: -mismatch.excess)[:WORST]
    actual.verify()
    expected.verify()
    verdict.mismatches = int(counts[2:].sum())
    verdict.histogram = dict(zip(BINS, counts.tolist(), strict=True)) if verdict.mismatches else {}
    return verdict
