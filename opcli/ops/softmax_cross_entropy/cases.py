"""Conformance cases of softmax-cross-entropy."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, BEYOND_16_BITS, Attrs, Case, Refusal, Rng, Sizes, Space, Tensors, changed, indices


def _batch(rng: Rng, rows: int, classes: int, true: int = 1, scale: float = 2) -> Tensors:
    return {"Logits": rng.normal(size=(rows, classes)) * scale, "Label": indices(rng, classes, rows, true)}


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 12, 13))
    yield Case("repeated-labels", _batch(rng, 6, 3, true=4))
    yield Case("wide", _batch(rng, 2, 131))
    yield Case("late-maximum", changed(_batch(rng, 3, 4200), "Logits", ([0, 1], [4199, 2050]), 110))
    yield Case("many-rows", _batch(rng, 1100, 5))
    yield Case("many-classes", changed(_batch(rng, 2, BEYOND_16_BITS + 1), "Label", 1, BEYOND_16_BITS))
    yield Case("one-class", _batch(rng, 2, 1))
    yield Case("large-logits", _batch(rng, 4, 20, scale=300))
    low = _batch(rng, 4, 40)
    yield Case("all-far-below-zero", low | {"Logits": low["Logits"] - 800})
    first = np.zeros((3, 1), np.int64)
    yield Case("confident-and-tied", {"Logits": np.array([[25.0, 0, 1], [3, 3, 3], [1, 4, 4]]), "Label": first})
    masked = _batch(rng, 3, 70) | {"Label": first + 69}
    masked["Logits"][0, :60] = -np.inf
    masked["Logits"][1, :69] = -1e20
    masked["Logits"][2, 5:40] = -1e20
    yield Case("masked", masked)
    odd = _batch(rng, 3, 5) | {"Label": first}
    odd["Logits"][0, 3] = np.nan
    odd["Logits"][1, 0] = -np.inf
    yield Case("nan-and-impossible-label", odd)
    yield Case("no-rows", _batch(rng, 0, 4), smooth=False)
    yield Case(
        "some-labels-ignored", changed(_batch(rng, 5, 9, 3), "Label", ([0, 1, 1], [0, 1, 2]), -100), extension=True
    )
    for name, rows, classes in (("soft", 12, 5), ("soft-wide", 3, 300)):
        soft = _batch(rng, rows, classes) | {"Label": rng.dirichlet(np.ones(classes), rows)}
        soft["Label"][0, 1] = 0
        soft["Logits"][0, 1] = -np.inf
        yield Case(name, soft, {"soft_label": True}, extension=True)
    smoothed = {"label_smoothing": 0.1}
    yield Case("smoothed", changed(_batch(rng, 5, 7, 2), "Label", (0, 1), -100), smoothed, extension=True)
    yield Case("smoothed-wide", _batch(rng, 2, 2100), smoothed, extension=True)
    soft = _batch(rng, 4, 19) | {"Label": rng.dirichlet(np.ones(19), 4)}
    yield Case("smoothed-soft", soft, smoothed | {"soft_label": True}, extension=True)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    tensors = _batch(rng, sizes["N"], sizes["K"], 2 if form == "two-labels" else 1, rng.choice([1, 2, 6]))
    if form != "soft":
        return Case(form, tensors)
    weights = rng.dirichlet(np.ones(sizes["K"]), sizes["N"])
    return Case(form, tensors | {"Label": weights}, {"soft_label": True}, extension=True)


SPACE = Space(_sized, dict.fromkeys("NK", ANY_SIZE), ("two-labels", "soft"))


def paddle_runs(tensors: Tensors, attrs: Attrs, grad: bool) -> bool:
    """It takes one label a row, and in a long row it takes NaN for a masked logit."""
    return len(tensors["Label"]) > 0 and tensors["Label"].shape[1] == 1 and not np.isnan(tensors["Logits"]).any()


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 4)
    for grad in (False, True):
        yield Refusal("Label[2, 0] is 4, outside [0, 4)", changed(good, "Label", 2, 4), {}, grad)
        yield Refusal("ignore_index=-1", changed(good, "Label", 0, -1), {}, grad)
        teacher = changed(good | {"Label": np.full((5, 4), 0.25)}, "Label", (3, 1), -2.5)
        yield Refusal("Label[3, 1] is -2.5, but a soft label", teacher, {"soft_label": True}, grad)
    yield Refusal("from 0 to 1", good, {"label_smoothing": 1.5})
    yield Refusal("looks one-hot", good | {"Label": np.eye(4, dtype=int)[[0, 1, 2, 3, 0]]}, {})
    yield Refusal("sizes disagree", good | {"Label": good["Label"][:4]}, {})
    yield Refusal("no columns", good | {"Label": good["Label"][:, :0]}, {})
