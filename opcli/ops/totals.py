"""A loss, added up over rows and over inputs. Totals merge, and take the same room for any number of rows."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opcli.host import Array, Shape
from opcli.ops.declare import Operator

PERCENTILES = {"median": 0.5, "p99": 0.99, "p999": 0.999}
DROPPED_BITS = 45
"""A value's bin is its float64 without these bits. That leaves 7 of the mantissa, so a bin is under 0.8% wide."""
INFINITE_BIN = int(np.float64(math.inf).view(np.int64)) >> DROPPED_BITS


class Histogram(NamedTuple):
    counts: Counter[int]
    """Of the values above 0, by their bin."""
    largest: float

    @staticmethod
    def of(values: Array) -> "Histogram":
        bins = values[values > 0].view(np.int64) >> DROPPED_BITS
        lowest = int(bins.min()) if len(bins) else 0
        counts = np.bincount(bins - lowest)
        used = np.flatnonzero(counts)
        return Histogram(
            Counter(dict(zip((used + lowest).tolist(), counts[used].tolist(), strict=True))),
            float(values.max(initial=0)),
        )

    def merged(self, other: "Histogram") -> "Histogram":
        return Histogram(self.counts + other.counts, float(np.maximum(self.largest, other.largest)))

    def figures(self, rows: int) -> dict[str, float]:
        """The percentiles of `rows` values, interpolated as NumPy does. Those that were not counted are 0."""
        if rows == 0 or math.isnan(self.largest):
            return dict.fromkeys((*PERCENTILES, "max"), math.nan)
        bins = np.array(sorted(self.counts), np.int64)
        middles = ((bins << DROPPED_BITS) + (1 << DROPPED_BITS - 1)).view(np.float64)
        values = np.append(0, np.where(bins < INFINITE_BIN, middles, math.inf).clip(max=self.largest))
        reached = np.cumsum([rows - self.counts.total(), *(self.counts[each] for each in bins.tolist())])
        figures = {}
        for name, share in PERCENTILES.items():
            at = share * (rows - 1)
            low, high = values[reached.searchsorted([math.floor(at), math.ceil(at)], "right")].tolist()
            figures[name] = low if low == high else low + (high - low) * (at % 1)
        return figures | {"max": self.largest}


@dataclass(frozen=True)
class Loss:
    rows: int = 0
    """The rows that count."""
    sum: float = 0.0
    squares: float = 0.0
    first_bad: list[int] | None = None
    """The position of the first row that made the sum NaN or infinite."""
    is_likelihood: bool = True
    """It is minus the logarithm of a probability, so its mean gives a perplexity."""
    others: Mapping[str, float] = field(default_factory=dict)
    """The sums for the operator's `means`."""
    histogram: Histogram | None = None

    @staticmethod
    def of(operator: Operator, results: Mapping[str, Array], first: int, lead: Shape) -> "Loss":
        """The share of any of the results, from row `first` on. `lead` is the leading axes of all the rows.

        A row that does not count adds nothing, so `rows` is left to the caller.
        """
        with np.errstate(all="ignore"):
            means = (mean for mean in operator.means if mean.result in results)
            others = {mean.name: float(mean.of(results[mean.result]).sum(dtype=np.float64)) for mean in means}
            if operator.loss not in results:
                return Loss(others=others)
            values = results[operator.loss].reshape(-1).astype(np.float64)
            first_bad = None
            if not math.isfinite(total := float(values.sum())):
                at = int(np.isfinite(values.cumsum()).argmin())
                first_bad = [int(index) for index in np.unravel_index(first + at, lead)]
            histogram = Histogram.of(values) if operator.has_percentiles else None
            squares = float(np.square(values, out=values).sum())
        return Loss(sum=total, squares=squares, first_bad=first_bad, others=others, histogram=histogram)

    def __add__(self, other: "Loss") -> "Loss":
        histograms = [each for each in (self.histogram, other.histogram) if each]
        return Loss(
            rows=self.rows + other.rows,
            sum=self.sum + other.sum,
            squares=self.squares + other.squares,
            first_bad=self.first_bad or other.first_bad,
            is_likelihood=self.is_likelihood and other.is_likelihood,
            others={
                name: self.others.get(name, 0) + other.others.get(name, 0) for name in {**self.others, **other.others}
            },
            histogram=reduce(Histogram.merged, histograms) if histograms else None,
        )

    def _standard_error(self) -> float:
        """That of the mean, for rows that are independent."""
        if self.rows < 2 or not math.isfinite(self.squares):
            return math.nan
        return math.sqrt(max(self.squares - self.sum / self.rows * self.sum, 0) / (self.rows - 1) / self.rows)

    def figures(self) -> dict[str, Any]:
        rows = self.rows or math.nan
        mean = self.sum / rows
        figures: dict[str, Any] = {
            "rows": self.rows,
            "sum": self.sum,
            "mean": mean,
            "standard_error": self._standard_error(),
        }
        if self.is_likelihood:
            figures["perplexity"] = math.inf if mean > 709 else math.exp(mean)
        if self.histogram:
            figures |= self.histogram.figures(self.rows)
        figures |= {name: total / rows for name, total in self.others.items()}
        return figures | ({"first_not_finite": self.first_bad} if self.first_bad else {})
