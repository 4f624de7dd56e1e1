"""Conformance cases of sampled-softmax-loss."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, BEYOND_16_BITS, Case, Refusal, Rng, Sizes, Space, Tensors, changed
from opcli.ops.sample_logits.cases import sampling


def _batch(rng: Rng, rows: int, width: int, classes: int, true: int = 1, bias: bool = True) -> Tensors:
    tensors = {
        "X": rng.normal(size=(rows, width)),
        "W": rng.normal(size=(classes, width)) / width**0.5,
        "Labels": rng.integers(0, min(classes, 8), (rows, true)),  # low classes, so that there are hits
    }
    return tensors | ({"Bias": rng.normal(size=(classes, 1))} if bias else {})


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 12, 5, 30), {"num_samples": 10, "seed": 1})
    yield Case("three-labels-no-bias", _batch(rng, 4, 3, 25, 3, False), {"num_samples": 19, "seed": 2})
    yield Case("keep-hits", _batch(rng, 4, 1, 12, 2), {"num_samples": 6, "seed": 3, "remove_accidental_hits": False})
    yield Case("with-replacement", _batch(rng, 3, 2, 6), {"num_samples": 20, "seed": 4, "uniq": False})
    yield Case("wide", _batch(rng, 2, 300, 5), {"num_samples": 3, "seed": 0})
    yield Case("many-rows", _batch(rng, 1100, 3, 20), {"num_samples": 4, "seed": 6})
    many = changed(_batch(rng, 3, 1, BEYOND_16_BITS, bias=False), "Labels", 1, BEYOND_16_BITS - 1)
    yield Case("many-classes-and-samples", many, {"num_samples": 1100, "seed": 7})
    yield Case("sparse", _batch(rng, 6, 4, 40, 2), {"num_samples": 5, "seed": 5, "is_sparse": True})
    yield Case("no-rows", _batch(rng, 0, 3, 5), {"num_samples": 2, "seed": 1}, smooth=False)
    yield Case("no-rows-sparse", _batch(rng, 0, 3, 5), {"num_samples": 2, "seed": 1, "is_sparse": True}, smooth=False)
    some = changed(_batch(rng, 5, 4, 20, 2), "Labels", ([0, 2, 2], [1, 0, 1]), -100)
    yield Case("derived-seed-some-labels-ignored", some, {"num_samples": 6}, extension=True)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    tensors = _batch(rng, sizes["N"], sizes["D"], sizes["K"], 2 if form == "two-labels" else 1, form != "no-bias")
    return Case(form, changed(tensors, "Labels", (-1, -1), sizes["K"] - 1), sampling(rng, sizes))


SPACE = Space(_sized, {"N": ANY_SIZE, "D": ANY_SIZE, "S": range(1, 4100), "K": ANY_SIZE[7:]}, ("two-labels", "no-bias"))


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 3, 9)
    attrs = {"num_samples": 3, "seed": 1}
    for grad in (False, True):
        yield Refusal("Labels[3, 0] is 9, outside [0, 9)", changed(good, "Labels", 3, 9), attrs, grad)
    yield Refusal("Labels[3, 0] is -2", changed(good, "Labels", 3, -2), attrs | {"is_sparse": True}, True)
    yield Refusal("only 9 distinct classes", good, {"num_samples": 10})
    yield Refusal("looks one-hot", good | {"Labels": np.eye(5, 9, dtype=int)}, attrs)
