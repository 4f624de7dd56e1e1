"""Conformance cases of sample-logits."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import Case, Rng, Tensors


def cases(rng: Rng) -> Iterator[Case]:
    def batch(rows: int, classes: int, true: int) -> Tensors:
        labels = rng.integers(0, min(classes, 8), (rows, true))  # low classes, so that there are hits
        return {"Logits": rng.normal(size=(rows, classes)), "Labels": labels}

    yield Case("plain", batch(5, 40, 1), {"num_samples": 8, "seed": 1})
    yield Case("three-labels", batch(4, 70, 3), {"num_samples": 37, "seed": 2})
    yield Case("keep-hits", batch(4, 20, 2), {"num_samples": 10, "seed": 3, "remove_accidental_hits": False})
    yield Case("with-replacement", batch(3, 9, 2), {"num_samples": 40, "seed": 4, "uniq": False})
    yield Case("every-class", batch(3, 120, 1), {"num_samples": 120, "seed": -5})
    yield Case("one-class", batch(2, 1, 1), {"num_samples": 1})
    odd = batch(4, 6, 1)
    odd["Logits"][:3, 0], odd["Labels"][:2, 0] = [np.inf, -np.inf, np.nan], [0, 3]
    yield Case("nan-and-infinity", odd, {"num_samples": 6, "seed": 6})
    own = batch(4, 12, 2)
    samples, q = np.hstack([own["Labels"], rng.integers(0, 12, (4, 19))]), rng.uniform(0.05, 1, (4, 21))
    samples[0, 3:5], q[0, 3:5] = [11, own["Labels"][0, 1]], 0  # Q of 0, without and with a hit
    own |= {"CustomizedSamples": samples, "CustomizedProbabilities": q}
    yield Case("customized", own)
    yield Case("customized-keep-hits", own, {"remove_accidental_hits": False})
    yield Case("no-rows", batch(0, 5, 1), {"num_samples": 2}, smooth=False)
