"""Conformance cases of huffman-tree."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import Case, Rng


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("two-classes", {"Counts": np.array([5, 3])})
    yield Case("words", {"Counts": rng.permutation(1000 // np.arange(1, 101))})
    yield Case("equal-counts", {"Counts": np.full(11, 7)})
    yield Case("unseen-classes", {"Counts": np.array([0, 9, 0, 0, 2, 0])})
    yield Case("deep", {"Counts": 2 ** np.arange(40)})
    yield Case("frequencies", {"Counts": rng.dirichlet(np.ones(23))})
