"""A loss, added up over rows and over inputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcli.host import Array, Shape


@dataclass(frozen=True)
class Loss:
    rows: int = 0
    """The rows that count."""
    sum: float = 0.0
    first_bad: list[int] | None = None
    """The position of the first row that made the sum NaN or infinite."""
    is_likelihood: bool = True
    """It is minus the logarithm of a probability, so its mean gives a perplexity."""

    @staticmethod
    def of(values: Array, rows: int, first: int, lead: Shape) -> "Loss":
        """The total of the losses from row `first` on. `lead` is the leading axes of all the rows."""
        with np.errstate(all="ignore"):
            if math.isfinite(total := float(values.sum(dtype=np.float64))):
                return Loss(rows, total)
            at = int(np.isfinite(values.cumsum(dtype=np.float64)).argmin())
        return Loss(rows, total, [int(index) for index in np.unravel_index(first + at, lead)])

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(
            self.rows + other.rows,
            self.sum + other.sum,
            self.first_bad or other.first_bad,
            self.is_likelihood and other.is_likelihood,
        )

    def figures(self) -> dict[str, Any]:
        mean = self.sum / self.rows if self.rows else math.nan
        figures = {
            "rows": self.rows,
            "sum": self.sum,
            "mean": mean,
            "perplexity": None if not self.is_likelihood else math.inf if mean > 709 else math.exp(mean),
        }
        return figures | ({"first_not_finite": self.first_bad} if self.first_bad else {})
