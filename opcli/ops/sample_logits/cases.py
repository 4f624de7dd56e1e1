"""Conformance cases of sample-logits."""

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


def _batch(rng: Rng, rows: int, classes: int, true: int) -> Tensors:
    labels = rng.integers(0, min(classes, 8), (rows, true))  # low classes, so that there are hits
    return {"Logits": rng.normal(size=(rows, classes)), "Labels": labels}


def _customized(rng: Rng) -> Tensors:
    own = _batch(rng, 4, 12, 2)
    samples = np.hstack([own["Labels"], rng.integers(0, 12, (4, 19))])
    q = rng.uniform(0.05, 1, (4, 21))
    samples[0, 3:5] = [11, own["Labels"][0, 1]]
    q[0, 3:5] = 0  # Q of 0, without and with a hit
    return own | {"CustomizedSamples": samples, "CustomizedProbabilities": q}


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 5, 40, 1), {"num_samples": 8, "seed": 1})
    yield Case("three-labels", _batch(rng, 4, 70, 3), {"num_samples": 37, "seed": 2})
    yield Case("keep-hits", _batch(rng, 4, 20, 2), {"num_samples": 10, "seed": 3, "remove_accidental_hits": False})
    yield Case("with-replacement", _batch(rng, 3, 9, 2), {"num_samples": 40, "seed": 4, "uniq": False})
    yield Case("every-class", _batch(rng, 3, 120, 1), {"num_samples": 120, "seed": -5})
    yield Case("one-class", _batch(rng, 2, 1, 1), {"num_samples": 1, "seed": 0})
    yield Case("many-rows", _batch(rng, 1100, 9, 1), {"num_samples": 3, "seed": 7})
    yield Case("many-samples", _batch(rng, 3, 3000, 1), {"num_samples": 1100, "seed": 8})
    many = changed(_batch(rng, 2, BEYOND_16_BITS, 1), "Labels", 1, BEYOND_16_BITS - 1)
    yield Case("many-classes", many, {"num_samples": 130, "seed": 9})
    odd = _batch(rng, 4, 6, 1)
    odd["Logits"][:3, 0] = [np.inf, -np.inf, np.nan]
    odd["Labels"][:2, 0] = [0, 3]
    yield Case("nan-and-infinity", odd, {"num_samples": 6, "seed": 6})
    yield Case("customized", _customized(rng))
    yield Case("customized-keep-hits", _customized(rng), {"remove_accidental_hits": False})
    yield Case("no-rows", _batch(rng, 0, 5, 1), {"num_samples": 2, "seed": 1}, smooth=False)
    yield Case("derived-seed", _batch(rng, 5, 40, 1), {"num_samples": 8}, extension=True)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    rows = sizes["N"]
    tensors = _batch(rng, rows, sizes["K"], 2 if form else 1)
    tensors["Labels"][-1, -1] = sizes["K"] - 1
    if form != "customized":
        return Case(form, tensors, sampling(rng, sizes))
    samples = np.hstack([tensors["Labels"], indices(rng, sizes["K"], rows, sizes["S"])])
    return Case(
        form, tensors | {"CustomizedSamples": samples, "CustomizedProbabilities": 1 - rng.random(samples.shape)}
    )


def sampling(rng: Rng, sizes: Sizes) -> Attrs:
    return {"num_samples": sizes["S"], "seed": size(rng, 2**31 - 1), "uniq": sizes["S"] <= sizes["K"]}


SPACE = Space(_sized, {"N": ANY_SIZE, "S": range(1, 4100), "K": ANY_SIZE}, ("two-labels", "customized"))


def paddle_runs(tensors: Tensors, attrs: Attrs, grad: bool) -> bool:
    """Its sampler always draws without replacement, takes a seed of 0 for none, and rounds Q to float32."""
    if "CustomizedSamples" in tensors:  # a hit whose Q is 0 cancels to 0
        return grad or not attrs["remove_accidental_hits"] or bool(tensors["CustomizedProbabilities"].all())
    is_drawn_alike = attrs["uniq"] and attrs["seed"] != 0 and (grad or tensors["Logits"].dtype == np.float32)
    return len(tensors["Logits"]) > 0 and is_drawn_alike


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 9, 1)
    own = _customized(rng)
    attrs = {"num_samples": 3, "seed": 1}
    for grad in (False, True):
        yield Refusal("Labels[3, 0] is 9, outside [0, 9)", changed(good, "Labels", 3, 9), attrs, grad)
        yield Refusal("CustomizedSamples[1, 5] is 12", changed(own, "CustomizedSamples", (1, 5), 12), {}, grad)
    yield Refusal("sampled-softmax-loss", changed(good, "Labels", 3, -100), attrs)
    yield Refusal("sampled-softmax-loss", good | {"Mask": np.ones((5, 1))}, attrs)
    yield Refusal("only 9 distinct classes", good, {"num_samples": 10})
    yield Refusal("only 9 distinct classes", good, {"num_samples": 10}, True)
    yield Refusal("needs the attribute num_samples", good, {})
    yield Refusal("must equal Labels", changed(own, "CustomizedSamples", (2, 0), 11), {})
    yield Refusal("must be 0 or more", changed(own, "CustomizedProbabilities", (2, 7), -1), {})
    yield Refusal("needs CustomizedProbabilities", without(own, "CustomizedProbabilities"), {})
    yield Refusal("needs CustomizedSamples", good, attrs | {"use_customized_samples": True})
    yield Refusal("sizes disagree", own, {"num_samples": 2})
    yield Refusal("Merge its leading axes", good | {"Logits": np.ones((5, 2, 9))}, attrs)
    dump = {"Samples": np.array([[2, 0, 2]]), "SampledLogits@GRAD": np.ones((1, 3))}
    yield Refusal("needs Logits", dump, {}, True)
    yield Refusal("must hold two sizes", dump | {"LogitsDim": np.array([1, 2, 3])}, {}, True)
    yield Refusal("the rows in LogitsDim", dump | {"LogitsDim": np.array([2, 4])}, {}, True)
    yield Refusal("Samples[0, 0] is 9", good | {"Samples": np.full((5, 4), 9)}, attrs, True)
