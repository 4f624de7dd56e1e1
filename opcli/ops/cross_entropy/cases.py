"""Conformance cases of cross-entropy."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, BEYOND_16_BITS, Attrs, Case, Refusal, Rng, Sizes, Space, Tensors, changed, indices


def _batch(rng: Rng, rows: int, classes: int) -> Tensors:
    return {"X": rng.dirichlet(np.ones(classes), rows), "Label": indices(rng, classes, rows, 1)}


def _at_label(*p: float) -> Tensors:
    return {"X": np.column_stack([1 - np.array(p), p]), "Label": np.ones((len(p), 1), np.int64)}


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 12, 13))
    yield Case("many-rows", _batch(rng, 2083, 3))
    yield Case("many-classes", changed(_batch(rng, 2, BEYOND_16_BITS), "Label", 1, BEYOND_16_BITS - 1))
    yield Case("one-class", _batch(rng, 3, 1))
    yield Case("tiny-probabilities", _at_label(1e-6, 1e-12, 1e-18, 1e-30, 1 - 1e-6, 1))
    yield Case("zero-and-nan", _at_label(0, np.nan, 0.5))
    certain = indices(rng, 70, 5, 1)
    yield Case("zeros-at-other-classes", {"X": np.eye(70)[certain[:, 0]] * 0.75, "Label": certain})
    yield Case("not-probabilities", _at_label(-0.5, 2, 0.5), compat_only=True)
    yield Case("no-rows", _batch(rng, 0, 4), smooth=False)
    for name, rows, classes in (("soft", 12, 5), ("soft-wide", 3, 300)):
        soft = changed(
            _batch(rng, rows, classes) | {"Label": rng.dirichlet(np.ones(classes), rows)}, "Label", (0, 1), 0
        )
        yield Case(name, soft, {"soft_label": True}, extension=True)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    tensors = _batch(rng, sizes["N"], sizes["K"])
    if not form:
        return Case(form, tensors)
    weights = rng.dirichlet(np.ones(sizes["K"]), sizes["N"])
    return Case(form, tensors | {"Label": weights}, {"soft_label": True}, extension=True)


SPACE = Space(_sized, dict.fromkeys("NK", ANY_SIZE), ("soft",))


def paddle_runs(tensors: Tensors, attrs: Attrs, grad: bool) -> bool:
    """Its gradient divides by a probability of 0."""
    return len(tensors["X"]) > 0 and not (grad and 0 in np.take_along_axis(tensors["X"], tensors["Label"], 1))


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 4) | {"Label": np.array([[0], [1], [2], [3], [1]])}
    for grad in (False, True):
        yield Refusal("Label[2, 0] is 4, outside [0, 4)", changed(good, "Label", 2, 4), {}, grad)
        yield Refusal("Label[4, 0] is -1", changed(good, "Label", 4, -1), {}, grad)
        yield Refusal("look like logits", changed(good, "X", (1, 1), -0.5), {}, grad)
        yield Refusal("X[3, 3] is 1.5", changed(good, "X", (3, 3), 1.5), {}, grad)
    yield Refusal("whole number", changed(good, "Label", 0, 0.5), {})
    yield Refusal("must be [1, 2, 1]", {"X": np.ones((1, 2, 3)), "Label": np.array([0])}, {})
    yield Refusal("one-hot", good | {"Label": np.eye(5, 4)}, {})
    yield Refusal("X[0, 2] is 7", changed(good, "X", (0, 2), 7) | {"Label": good["X"]}, {"soft_label": True})
