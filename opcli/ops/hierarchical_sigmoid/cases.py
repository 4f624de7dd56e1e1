"""Conformance cases of hierarchical-sigmoid."""

from collections.abc import Iterator

import numpy as np

from opcli.host import Array
from opcli.ops.case import Case, Rng, Tensors


def cases(rng: Rng) -> Iterator[Case]:
    def batch(rows: int, width: int, classes: int, scale: float = 1) -> Tensors:
        return {
            "X": rng.normal(size=(rows, width)) * scale,
            "W": rng.normal(size=(classes - 1, width)) / width**0.5,
            "Bias": rng.normal(size=(classes - 1, 1)),
            "Label": rng.integers(0, classes, (rows, 1)),
        }

    def paths(count: int, depth: int, nodes: int) -> tuple[Array, Array]:
        live = np.arange(depth) < np.append([0, depth], rng.integers(1, depth + 1, count - 2))[:, None]
        table, code = rng.integers(0, nodes, (count, depth)), rng.integers(0, 2, (count, depth))
        return np.where(live, table, -1), np.where(live, code, -1)

    def without(tensors: Tensors, name: str) -> Tensors:
        return {key: value for key, value in tensors.items() if key != name}

    yield Case("full-tree", batch(9, 8, 16), {"num_classes": 16})
    yield Case("uneven-tree", batch(12, 5, 11), {"num_classes": 11})
    yield Case("two-classes-no-bias", without(batch(6, 1, 2), "Bias"), {"num_classes": 2})
    yield Case("wide", batch(3, 83, 6), {"num_classes": 6})
    yield Case("spare-rows", batch(4, 3, 5) | {"Label": np.arange(4)[:, None] % 3}, {"num_classes": 3})
    yield Case("busy-root", batch(150, 2, 3), {"num_classes": 3})
    yield Case("clipped", batch(10, 4, 6, scale=60), {"num_classes": 6})
    yield Case("sparse", batch(5, 7, 50), {"num_classes": 50, "is_sparse": True})
    edges = np.array([[20], [-20], [40], [-40], [0.0]])
    confident = {"X": edges, "W": np.ones((1, 1)), "Label": np.array([[1], [0], [0], [1], [0]])}
    yield Case("confident-and-at-the-clip", confident, {"num_classes": 2})
    odd = batch(4, 3, 8)
    odd["X"][1, 2] = np.nan
    yield Case("nan", odd, {"num_classes": 8})
    custom = without(batch(8, 6, 14), "Label") | dict(zip(("PathTable", "PathCode"), paths(8, 5, 13), strict=True))
    yield Case("custom-tree", custom)
    deep = without(batch(4, 3, 90), "Label") | dict(zip(("PathTable", "PathCode"), paths(4, 35, 89), strict=True))
    yield Case("custom-tree-deep-sparse", deep, {"is_sparse": True})
    by_class = batch(7, 4, 10) | dict(zip(("ClassPathTable", "ClassPathCode"), paths(10, 4, 9), strict=True))
    yield Case("class-tables", by_class)
    yield Case("class-tables-sparse", by_class, {"is_sparse": True})
    yield Case("no-rows", batch(0, 3, 4), {"num_classes": 4}, smooth=False)
    yield Case("no-rows-sparse", batch(0, 3, 4), {"num_classes": 4, "is_sparse": True}, smooth=False)
