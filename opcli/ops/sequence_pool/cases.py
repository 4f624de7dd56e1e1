"""Conformance cases of sequence-pool."""

from collections.abc import Iterator

import numpy as np

from opcli.host import Array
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
    lengths,
    offsets,
)

POOLTYPES = "SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"


def _batch(rng: Rng, counts: list[int] | Array, *row: int) -> Tensors:
    return {"X": rng.normal(size=(np.sum(counts, dtype=int), *row)), "X@LOD0": offsets(counts)}


def cases(rng: Rng) -> Iterator[Case]:
    for pooltype in POOLTYPES:
        name = pooltype.lower()
        attrs = {"pooltype": pooltype}
        yield Case(f"{name}-empty-sequences", _batch(rng, [0, 3, 0, 0, 1, 8, 0], 11), {**attrs, "pad_value": 2.5})
        nested = _batch(rng, [2, 1, 4, 0, 3], 6)
        nested |= {"X@LOD1": nested["X@LOD0"], "X@LOD0": offsets([2, 0, 3])}
        yield Case(f"{name}-two-levels", nested, attrs)
        yield Case(f"{name}-three-axes", _batch(rng, [2, 0, 5], 2, 3), attrs, extension=True)
        yield Case(f"{name}-one-axis", _batch(rng, [1, 90, 2, 67]), attrs, extension=True)
        yield Case(f"{name}-long", _batch(rng, [33, 257, 0, 1025, 1, 4100], 2), attrs)
        yield Case(f"{name}-no-rows", _batch(rng, [0, 0], 3), {**attrs, "pad_value": -1.0}, smooth=False)
    for pooltype, last in (("AVERAGE", 7), ("MAX", 4), ("FIRST", 4)):
        normalized = {"pooltype": pooltype, "normalize": True}
        yield Case(f"{pooltype.lower()}-normalized", _batch(rng, [5, 0, last], 11), normalized, extension=True)
    yield Case("normalized-long-and-wide", _batch(rng, [300, 2], 67), {"normalize": True}, extension=True)
    for pooltype in ("AVERAGE", "MAX"):
        many = changed(_batch(rng, [BEYOND_16_BITS, 5], 1), "X", BEYOND_16_BITS - 1, 9)
        yield Case(f"{pooltype.lower()}-many-rows", many, {"pooltype": pooltype})
        extreme = _batch(rng, [4, 3, 5], 4)
        extreme["X"] = -np.abs(extreme["X"]) * [1e36, 1e-30, 1e25, 1]
        yield Case(f"{pooltype.lower()}-extreme-values", extreme, {"pooltype": pooltype}, smooth=False)
    yield Case("sum-no-sequences", _batch(rng, [], 3), {"pooltype": "SUM"}, smooth=False)
    ties = _batch(rng, [6, 1, 12, 300], 17)
    yield Case("max-ties", {**ties, "X": ties["X"].round().clip(max=1)}, {"pooltype": "MAX"}, smooth=False)
    yield Case("max-is-test", _batch(rng, [3, 2], 4), {"pooltype": "MAX", "is_test": True})
    odd = _batch(rng, [3, 3, 12], 5)
    odd["X"][[0, 1, 2, 5, 11, 14], [0, 1, 1, 2, 0, 0]] = np.nan
    odd["X"][3:6, 3] = -np.inf
    odd["X"][7, 4] = np.inf
    yield Case("max-nan-and-infinity", odd, {"pooltype": "MAX"})
    yield Case("sum-nan-and-infinity", odd, {"pooltype": "SUM"})


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    return Case(form, _batch(rng, lengths(rng, sizes), sizes["D"]))


SPACE = Space(_sized, dict.fromkeys("BTD", ANY_SIZE))


def paddle_runs(tensors: Tensors, attrs: Attrs, grad: bool) -> bool:
    """It pools float32 alone, and refuses more sequences than rows."""
    sequences = len(tensors.get("X@LOD1", tensors["X@LOD0"])) - 1
    return len(tensors["X"]) >= max(sequences, 1) and tensors["X"].dtype == np.float32


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, [2, 0, 3], 2)
    index = {"MaxIndex": np.array([[0, 1], [-1, -1], [2, 4]])}
    for grad in (False, True):
        yield Refusal("begin with 0", changed(good, "X@LOD0", 0, 1), {}, grad)
        yield Refusal("never fall", changed(good, "X@LOD0", 2, 1), {}, grad)
        yield Refusal("must cover all 5 rows", changed(good, "X@LOD0", 3, 9), {}, grad)
    yield Refusal("X_starts", good | {"X@LOD0": good["X@LOD0"][:-1]}, {})
    yield Refusal("needs X@LOD0", {"X": good["X"]}, {})
    yield Refusal("one of AVERAGE", good, {"pooltype": "median"})
    yield Refusal("padded batch", {"X": np.ones((2, 4, 3)), "lengths": np.array([2, 4])}, {})
    yield Refusal("2 (the rows of Out@GRAD) against 3 (the sequences", good | {"Out@GRAD": np.ones((2, 2))}, {}, True)
    yield Refusal("must be [3, 2]", good | {"Out@GRAD": np.ones((3, 5))}, {}, True)
    yield Refusal("no pooltype is given", good | index, {}, True)
    yield Refusal("holds rows 2 to 4", changed(good | index, "MaxIndex", (2, 0), 1), {"pooltype": "MAX"}, True)
    yield Refusal("is empty", changed(good | index, "MaxIndex", (1, 1), 0), {"pooltype": "MAX"}, True)
