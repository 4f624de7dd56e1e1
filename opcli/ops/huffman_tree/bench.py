"""Workloads of huffman-tree. Neither NumPy nor PyTorch builds such trees, so it has no peer."""

import numpy as np

from opcli.ops.case import Attrs, Rng, Tensors, Workload


def word_counts(rng: Rng, classes: int) -> tuple[Tensors, Attrs]:
    return {"Counts": rng.permutation(10 * classes // np.arange(1, classes + 1))}, {}


WORKLOADS = (Workload("skewed", word_counts, {"classes": 100_000}),)


def random(rng: Rng, entries: int) -> Workload:
    return Workload("skewed", word_counts, {"classes": entries // 100 + 2})
