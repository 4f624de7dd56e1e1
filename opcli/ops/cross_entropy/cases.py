"""Conformance cases of cross-entropy."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import Case, Rng, Tensors


def cases(rng: Rng) -> Iterator[Case]:
    def batch(rows: int, classes: int) -> Tensors:
        return {"X": rng.dirichlet(np.ones(classes), rows), "Label": rng.integers(0, classes, (rows, 1))}

    def at_label(*p: float) -> Tensors:
        return {"X": np.column_stack([1 - np.array(p), p]), "Label": np.ones((len(p), 1), np.int64)}

    yield Case("plain", batch(10, 13))
    yield Case("many-rows", batch(83, 3))
    yield Case("one-class", batch(3, 1))
    yield Case("tiny-probabilities", at_label(1e-6, 1e-12, 1e-18, 1 - 1e-6, 1))
    yield Case("zero-and-nan", at_label(0, np.nan, 0.5))
    yield Case("not-probabilities", at_label(-0.5, 2, 0.5), compat_only=True)
    yield Case("no-rows", batch(0, 4), smooth=False)
