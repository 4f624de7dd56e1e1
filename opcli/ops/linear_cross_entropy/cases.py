"""Conformance cases of linear-cross-entropy."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, BEYOND_16_BITS, Case, Refusal, Rng, Sizes, Space, Tensors, changed, indices


def _batch(rng: Rng, rows: int, width: int, classes: int, bias: bool = True, scale: float = 2) -> Tensors:
    tensors = {
        "X": rng.normal(size=(rows, width)) * scale,
        "W": rng.normal(size=(classes, width)) / width**0.5,
        "Label": indices(rng, classes, rows, 1),
    }
    return tensors | ({"Bias": rng.normal(size=(classes, 1))} if bias else {})


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 12, 5, 13))
    yield Case("no-bias", _batch(rng, 4, 3, 70, False))
    yield Case("one-class", _batch(rng, 2, 2, 1))
    yield Case("wide", _batch(rng, 3, 300, 5))
    yield Case("many-rows", _batch(rng, 1100, 3, 6))
    yield Case("many-classes", changed(_batch(rng, 3, 1, BEYOND_16_BITS, False), "Label", 1, BEYOND_16_BITS - 1))
    yield Case("large-logits", _batch(rng, 4, 6, 20, scale=300))
    late = changed(_batch(rng, 3, 2, 4200), "Bias", slice(2100), -np.inf) | {
        "Label": np.array([[4199], [2100], [3000]])
    }
    yield Case("masked-start-and-late-maximum", changed(late, "Bias", 4198, 110))
    yield Case("no-rows", _batch(rng, 0, 3, 4), smooth=False)
    yield Case("scaled", _batch(rng, 5, 4, 21, False), {"logit_scale": 0.25}, extension=True)
    yield Case("capped", _batch(rng, 5, 4, 21), {"softcap": 3.0}, extension=True)
    yield Case("smoothed", _batch(rng, 5, 4, 21), {"label_smoothing": 0.1}, extension=True)
    together = {"logit_scale": 1.5, "softcap": 5.0, "label_smoothing": 0.2}
    yield Case("scaled-capped-and-smoothed", _batch(rng, 3, 2, 4200), together, extension=True)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    return Case(form, _batch(rng, sizes["N"], sizes["D"], sizes["K"], not form))


SPACE = Space(_sized, dict.fromkeys("NDK", ANY_SIZE), ("no-bias",))


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 3, 9)
    for grad in (False, True):
        yield Refusal("Label[3, 0] is 9, outside [0, 9)", changed(good, "Label", 3, 9), {}, grad)
    yield Refusal("must be at least 0", good, {"softcap": -1.0})
    yield Refusal("must be finite", good, {"logit_scale": np.nan})
    yield Refusal("sizes disagree", good | {"W": good["W"].T.copy()}, {})
    yield Refusal("sizes disagree", good | {"Bias": good["Bias"][:8]}, {})
