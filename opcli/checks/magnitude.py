"""The typical magnitude of a tensor: the median of its magnitudes, leaving out zeros and masks.

Magnitudes are counted in bins, 16 for each doubling, so that any number of them takes the same memory.
"""

import numpy as np

from opcli.host import Array, widened

SHIFT = 48  # of a float64's bits, which leaves the exponent and four more
NOT_FINITE = 0x7FF0
LEAST_MASK = int(np.float64(96).view("i8") >> SHIFT)
AROUND = 32  # bins: a factor of four
SAMPLE = 4096  # of a window
SHORTEST_ROW = 16  # a shorter row's median is too easily moved


def bins_of(values: Array) -> Array:
    return np.abs(widened(values), dtype="f8").view("i8") >> SHIFT


class Magnitudes:
    def __init__(self) -> None:
        self.counts = np.zeros(1 << 15)
        self.is_mask = np.zeros(1 << 15, bool)

    @staticmethod
    def sample(values: Array) -> tuple[Array, int]:
        """The bins of some entries of a flat array, and how many entries each stands for."""
        step = len(values) // SAMPLE | 1
        bins = bins_of(values[::step])
        is_mostly_empty = np.count_nonzero((bins > 0) & (bins < LEAST_MASK)) < SAMPLE // 64
        if step > 1 and is_mostly_empty:  # the few ordinary values may lie between the samples
            values = widened(values)
            bins = bins_of(values[values != 0])
            step = 1
        return bins, step

    def add(self, bins: Array, weight: int) -> None:
        self.counts += np.bincount(bins, minlength=len(self.counts)) * weight

    def _find_masks(self) -> None:
        """A mask is one large value, repeated with little or no noise, where ordinary data spreads over many bins."""
        counts = self.counts
        for top in LEAST_MASK + np.argsort(-counts[LEAST_MASK:NOT_FINITE])[:16]:
            cluster = slice(top - 1, top + 2)
            around = slice(top - AROUND, top + AROUND + 1)
            if counts[cluster].sum() >= max(0.9 * counts[around].sum(), 2):
                self.is_mask[cluster] = True

    def median(self) -> float:
        """The median magnitude, or 0 if there are only zeros and masks."""
        self._find_masks()
        self.is_mask[0] = self.is_mask[NOT_FINITE:] = True
        reached = np.where(self.is_mask, 0, self.counts).cumsum()
        return _middle(np.searchsorted(reached, reached[-1] / 2)).item() if reached[-1] else 0.0

    def row_medians(self, rows: Array) -> Array:
        """Each row's median magnitude, or 0 if it has few entries that count. Call `median` first."""
        bins = bins_of(rows)
        bins[self.is_mask[bins]] = NOT_FINITE
        bins.sort(1)
        counts = (bins < NOT_FINITE).sum(1)
        return np.where(counts >= SHORTEST_ROW, _middle(bins[np.arange(len(bins)), (counts - 1) // 2]), 0)


def _middle(bins: Array | np.intp) -> Array:
    return np.asarray(bins << SHIFT | 1 << SHIFT - 1).view("f8")
