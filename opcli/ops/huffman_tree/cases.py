"""Conformance cases of huffman-tree."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, Case, Refusal, Rng, Sizes, Space, size


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("two-classes", {"Counts": np.array([5, 3])})
    yield Case("words", {"Counts": rng.permutation(1000 // np.arange(1, 101))})
    yield Case("equal-counts", {"Counts": np.full(11, 7)})
    yield Case("unseen-classes", {"Counts": np.array([0, 9, 0, 0, 2, 0])})
    yield Case("deep", {"Counts": 2 ** np.arange(40)})
    yield Case("frequencies", {"Counts": rng.dirichlet(np.ones(23))})
    yield Case("many-classes", {"Counts": rng.integers(0, 2**33, 1100)})


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    return Case(form, {"Counts": rng.integers(0, size(rng, 10**6, 2), sizes["C"])})


SPACE = Space(_sized, {"C": ANY_SIZE[1:]})


def refusals(rng: Rng) -> Iterator[Refusal]:
    yield Refusal("at least 2 classes", {"Counts": np.array([3])}, {})
    yield Refusal("Counts[1] is -2", {"Counts": np.array([3, -2])}, {})
    yield Refusal("Counts[2] is nan", {"Counts": np.array([3, 1, np.nan])}, {})
