"""Conformance cases of hierarchical-top-k."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, Case, Refusal, Rng, Sizes, Space, Tensors, changed, size, without


def _model(rng: Rng, rows: int, width: int, classes: int, scale: float = 1) -> Tensors:
    return {
        "X": rng.normal(size=(rows, width)) * scale,
        "W": rng.normal(size=(classes - 1, width)) / width**0.5,
        "Bias": rng.normal(size=(classes - 1, 1)) * scale,
    }


def _tree(rng: Rng, classes: int, upwards: bool = False) -> Tensors:
    """Each node splits a leaf that is drawn at random."""
    paths: list[list[tuple[int, int]]] = [[]]
    for node in rng.permutation(classes - 1).tolist():
        path = paths.pop(rng.integers(len(paths)))
        paths += [[*path, (node, bit)] for bit in (0, 1)]
    steps = np.full((classes, max(map(len, paths)), 2), -1)
    for row, path in zip(steps, paths, strict=True):
        row[: len(path)] = path[::-1] if upwards else path
    return {"ClassPathTable": steps[:, :, 0].copy(), "ClassPathCode": steps[:, :, 1].copy()}


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("default-tree", _model(rng, 9, 5, 13), {"num_classes": 13, "k": 3})
    yield Case("custom-tree", _model(rng, 6, 19, 40) | _tree(rng, 40), {"k": 5})
    yield Case("paths-to-the-root", without(_model(rng, 6, 3, 21), "Bias") | _tree(rng, 21, upwards=True))
    yield Case("two-classes", _model(rng, 3, 2, 2), {"num_classes": 2, "k": 2})
    yield Case("every-class", _model(rng, 2, 4, 37), {"num_classes": 37, "k": 37})
    yield Case("spare-rows", _model(rng, 4, 300, 30), {"num_classes": 11})
    yield Case("nearly-even", _model(rng, 3, 8, 3000, scale=0.05), {"num_classes": 3000, "k": 2})
    yield Case("ties", _model(rng, 2, 3, 11, scale=0), {"num_classes": 11, "k": 7})
    yield Case("many-rows", _model(rng, 1100, 2, 6), {"num_classes": 6})
    yield Case("nan", changed(_model(rng, 3, 4, 9), "X", (1, 2), np.nan), {"num_classes": 9, "k": 2})
    yield Case("no-rows", _model(rng, 0, 3, 4), {"num_classes": 4})


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    classes = sizes["C"]
    model = _model(rng, sizes["N"], sizes["D"], classes)
    attrs = {"k": size(rng, min(classes, 40))}
    if form:
        return Case(form, model | _tree(rng, classes, rng.random() < 0.5), attrs)
    return Case(form, model, attrs | {"num_classes": classes})


SPACE = Space(_sized, {"N": ANY_SIZE, "D": ANY_SIZE, "C": ANY_SIZE[1:]}, ("custom-tree",))


def refusals(rng: Rng) -> Iterator[Refusal]:
    model = _model(rng, 5, 3, 4)
    table = np.array([[0, 1], [0, 1], [0, 2], [0, 2]])
    good = model | {"ClassPathTable": table, "ClassPathCode": np.array([[0, 0], [0, 1], [1, 0], [1, 1]])}
    yield Refusal("needs the attribute num_classes", model, {})
    yield Refusal("only 4 classes", good, {"k": 5})
    yield Refusal("at least 1", good, {"k": 0})
    yield Refusal("needs ClassPathCode", without(good, "ClassPathCode"), {})
    yield Refusal("ClassPathTable[2, 1] is 3, outside [0, 3)", changed(good, "ClassPathTable", (2, 1), 3), {})
    yield Refusal("a bit is 0 or 1", changed(good, "ClassPathCode", (1, 1), 2), {})
    yield Refusal("ClassPathTable[3] does not lead", changed(good, "ClassPathCode", (3, 1), 0), {})
    yield Refusal("ClassPathTable[2] does not lead", changed(good, "ClassPathTable", ([2, 3], 1), 1), {})
