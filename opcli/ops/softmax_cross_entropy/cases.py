"""Conformance cases of softmax-cross-entropy."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import Case, Rng, Tensors


def cases(rng: Rng) -> Iterator[Case]:
    def batch(rows: int, classes: int, true: int = 1, scale: float = 2) -> Tensors:
        return {"Logits": rng.normal(size=(rows, classes)) * scale, "Label": rng.integers(0, classes, (rows, true))}

    yield Case("plain", batch(7, 13))
    yield Case("repeated-labels", batch(6, 3, true=4))
    yield Case("wide", batch(2, 131))
    yield Case("one-class", batch(2, 1))
    yield Case("large-logits", batch(4, 20, scale=300))
    first = np.zeros((3, 1), np.int64)
    yield Case("confident-and-tied", {"Logits": np.array([[25.0, 0, 1], [3, 3, 3], [1, 4, 4]]), "Label": first})
    masked = batch(3, 70) | {"Label": first + 69}
    masked["Logits"][0, :60], masked["Logits"][1, :69], masked["Logits"][2, 5:40] = -np.inf, -1e20, -1e20
    yield Case("masked", masked)
    odd = batch(3, 5) | {"Label": first}
    odd["Logits"][0, 3], odd["Logits"][1, 0] = np.nan, -np.inf
    yield Case("nan-and-impossible-label", odd)
    yield Case("no-rows", batch(0, 4), smooth=False)
