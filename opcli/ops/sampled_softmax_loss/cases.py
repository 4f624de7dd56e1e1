"""Conformance cases of sampled-softmax-loss."""

from collections.abc import Iterator

from opcli.ops.case import Case, Rng, Tensors


def cases(rng: Rng) -> Iterator[Case]:
    def batch(rows: int, width: int, classes: int, true: int = 1, bias: bool = True) -> Tensors:
        tensors = {
            "X": rng.normal(size=(rows, width)),
            "W": rng.normal(size=(classes, width)) / width**0.5,
            "Labels": rng.integers(0, min(classes, 8), (rows, true)),  # low classes, so that there are hits
        }
        return tensors | ({"Bias": rng.normal(size=(classes, 1))} if bias else {})

    yield Case("plain", batch(7, 5, 30), {"num_samples": 10, "seed": 1})
    yield Case("three-labels-no-bias", batch(4, 3, 25, 3, False), {"num_samples": 19, "seed": 2})
    yield Case("keep-hits", batch(4, 1, 12, 2), {"num_samples": 6, "seed": 3, "remove_accidental_hits": False})
    yield Case("with-replacement", batch(3, 2, 6), {"num_samples": 20, "seed": 4, "uniq": False})
    yield Case("wide", batch(2, 35, 5), {"num_samples": 3})
    yield Case("sparse", batch(6, 4, 40, 2), {"num_samples": 5, "seed": 5, "is_sparse": True})
    yield Case("no-rows", batch(0, 3, 5), {"num_samples": 2}, smooth=False)
    yield Case("no-rows-sparse", batch(0, 3, 5), {"num_samples": 2, "is_sparse": True}, smooth=False)
