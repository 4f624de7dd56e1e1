"""Conformance cases of hierarchical-sigmoid."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import (
    ANY_SIZE,
    BEYOND_16_BITS,
    Attrs,
    Case,
    Refusal,
    Rng,
    Sizes,
    Space,
    Tensors,
    changed,
    indices,
    size,
    without,
)


def _batch(rng: Rng, rows: int, width: int, classes: int, scale: float = 1) -> Tensors:
    return {
        "X": rng.normal(size=(rows, width)) * scale,
        "W": rng.normal(size=(classes - 1, width)) / width**0.5,
        "Bias": rng.normal(size=(classes - 1, 1)),
        "Label": indices(rng, classes, rows, 1),
    }


def _paths(rng: Rng, prefix: str, count: int, depth: int, nodes: int) -> Tensors:
    """The first is empty, and the second has the full depth."""
    steps = np.append([0, depth], rng.integers(1, depth + 1, max(count - 2, 0)))[-count:]
    live = np.arange(depth) < steps[:, None]
    table = rng.integers(0, nodes, (count, depth))
    code = rng.integers(0, 2, (count, depth))
    return {f"{prefix}PathTable": np.where(live, table, -1), f"{prefix}PathCode": np.where(live, code, -1)}


def _custom(rng: Rng, rows: int, width: int, depth: int, nodes: int) -> Tensors:
    return without(_batch(rng, rows, width, nodes + 1), "Label") | _paths(rng, "", rows, depth, nodes)


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("uneven-tree", _batch(rng, 12, 5, 11), {"num_classes": 11})
    yield Case("full-tree", _batch(rng, 9, 8, 16), {"num_classes": 16})
    yield Case("two-classes-no-bias", without(_batch(rng, 6, 1, 2), "Bias"), {"num_classes": 2})
    yield Case("wide", _batch(rng, 3, 83, 6), {"num_classes": 6})
    yield Case("very-wide", _batch(rng, 3, 1100, 5), {"num_classes": 5})
    yield Case("spare-rows", _batch(rng, 4, 3, 5) | {"Label": np.arange(4)[:, None] % 3}, {"num_classes": 3})
    yield Case("busy-root", _batch(rng, 150, 2, 3), {"num_classes": 3})
    yield Case("many-rows", _batch(rng, 2100, 3, 7), {"num_classes": 7})
    many = without(_batch(rng, 40, 1, 2 * BEYOND_16_BITS), "Bias")
    yield Case("many-classes", many, {"num_classes": 2 * BEYOND_16_BITS})
    yield Case("clipped", _batch(rng, 10, 4, 6, scale=60), {"num_classes": 6})
    yield Case("sparse", _batch(rng, 5, 7, 50), {"num_classes": 50, "is_sparse": True})
    edges = np.array([[20], [-20], [40], [-40], [0.0]])
    confident = {"X": edges, "W": np.ones((1, 1)), "Label": np.array([[1], [0], [0], [1], [0]])}
    yield Case("confident-and-at-the-clip", confident, {"num_classes": 2})
    yield Case("nan", changed(_batch(rng, 4, 3, 8), "X", (1, 2), np.nan), {"num_classes": 8})
    yield Case("custom-tree", _custom(rng, 12, 6, 5, 13))
    yield Case("custom-tree-deep-sparse", _custom(rng, 4, 3, 70, 89), {"is_sparse": True})
    by_class = _batch(rng, 12, 4, 10) | _paths(rng, "Class", 10, 4, 9)
    yield Case("class-tables", by_class, extension=True)
    yield Case("class-tables-sparse", by_class, {"is_sparse": True}, extension=True)
    yield Case("no-rows", _batch(rng, 0, 3, 4), {"num_classes": 4}, smooth=False)
    yield Case("no-rows-sparse", _batch(rng, 0, 3, 4), {"num_classes": 4, "is_sparse": True}, smooth=False)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    tensors = _batch(rng, sizes["N"], sizes["D"], sizes["R"] + 1, rng.choice([1, 3]))
    tensors = tensors if rng.random() < 0.7 else without(tensors, "Bias")
    if not form:
        return Case(form, tensors, {"num_classes": sizes["R"] + 1})
    return Case(form, without(tensors, "Label") | _paths(rng, "", sizes["N"], size(rng, 40), sizes["R"]))


SPACE = Space(_sized, dict.fromkeys("NDR", ANY_SIZE), ("custom-tree",))


def paddle_runs(tensors: Tensors, attrs: Attrs, grad: bool) -> bool:
    return len(tensors["X"]) > 0


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 3, 6)
    custom = _custom(rng, 5, 3, 4, 7)
    attrs = {"num_classes": 6}
    for grad in (False, True):
        yield Refusal("Label[1, 0] is 6, outside [0, 6)", changed(good, "Label", 1, 6), attrs, grad)
        yield Refusal("PathTable[1, 2] is 7", changed(custom, "PathTable", (1, 2), 7), {}, grad)
        yield Refusal("after a negative node", changed(custom, "PathTable", (1, 1), -1), {}, grad)
        yield Refusal("a bit is 0 or 1", changed(custom, "PathCode", (1, 0), 2), {}, grad)
    yield Refusal("Label[1, 0] is 6", changed(good, "Label", 1, 6), attrs | {"is_sparse": True}, True)
    yield Refusal("num_classes=6", good, {})
    yield Refusal("2 to 6", good, {"num_classes": 7})
    yield Refusal("2 to 6", good, {"num_classes": 1})
    yield Refusal("2 (the rows of Bias) against 5 (the rows of W)", good | {"Bias": np.ones(2)}, attrs)
    yield Refusal("Label has the shape [5, 2], but it must be [N, 1]", good | {"Label": np.ones((5, 2), int)}, attrs)
    yield Refusal("two trees", custom | {"ClassPathTable": custom["PathTable"]}, {})
    yield Refusal("epmap", without(good, "W"), attrs)
    yield Refusal("needs PathCode", without(custom, "PathCode"), {})
    yield Refusal("sizes disagree", good | {"W": good["W"][:, :2]}, attrs)
    yield Refusal("differs from the forward pass", good | {"PreOut": np.full((5, 3), 30.0)}, attrs, True)
