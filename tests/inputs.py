"""Jobs that are large enough to be shared between threads, cut into pieces, and spread over a GPU."""

import zlib

import numpy as np

import opcli
from opcli import ops
from opcli.checks.conformance import Conformance
from opcli.ops.case import Case, offsets, padding_mask, zipf


def lengths_with(rng, long):
    return np.concatenate([rng.integers(0, 9, 3000), [long, 0, 700], rng.integers(0, 40, 500), [long + 1, 0]])


def pool(pooltype, width):
    def build(rng):
        lengths = lengths_with(rng, 1_200_000 // width)
        x = rng.normal(size=(lengths.sum(), width)).round(2)
        return "sequence-pool", {"X": x, "X@LOD0": offsets(lengths)}, {"pooltype": pooltype}

    return build


def padded_pool(pooltype):
    def build(rng):
        mask = padding_mask(rng, 3, 9000) & (rng.random((3, 9000)) < 0.9)
        return "sequence-pool", {"X": rng.normal(size=(3, 9000, 136)).round(2), "Mask": mask}, {"pooltype": pooltype}

    return build


def bags(pooltype, **attrs):
    def build(rng):
        cuts = offsets(lengths_with(rng, 30_000))
        tensors = {"Ids": zipf(rng, 5000, cuts[-1], 1), "Ids@LOD0": cuts, "W": rng.normal(size=(5000, 40))}
        tensors |= {"Weights": rng.normal(size=(cuts[-1], 1))} if pooltype == "SUM" else {}
        return "embedding-pool", tensors, {"pooltype": pooltype, **attrs}

    return build


def layer(rng, rows, width, height):
    w = rng.normal(size=(height, width)) / width**0.5
    return {"X": rng.normal(size=(rows, width)), "W": w, "Bias": rng.normal(size=(height, 1))}


def tree(custom, **attrs):
    def build(rng):
        tensors = layer(rng, 3000, 83, 3000) | {"Label": zipf(rng, 3001, 3000, 1)}
        tensors |= opcli.run("huffman-tree", {"Counts": 1 / np.arange(1, 3002)}) if custom else {}
        return "hsigmoid", tensors, {"num_classes": 3001, **attrs}

    return build


def logits(operator, label, rows, classes, **attrs):
    return lambda rng: (
        operator,
        {"Logits": rng.normal(size=(rows, classes)), label: zipf(rng, classes, rows, 2)},
        attrs,
    )


def documents(rng):
    tensors = {
        "Logits": rng.normal(size=(5, 60, 5003)),
        "Label": zipf(rng, 5003, 5, 60),
        "Mask": padding_mask(rng, 5, 60),
    }
    return "softmax-cross-entropy", tensors, {"shift": True}


def sampled(**attrs):
    return lambda rng: (
        "sampled-softmax-loss",
        layer(rng, 2500, 37, 4000) | {"Labels": zipf(rng, 4000, 2500, 2)},
        {"num_samples": 1100, **attrs},
    )


def head(rows, classes):
    return lambda rng: (
        "linear-cross-entropy",
        layer(rng, rows, 24, classes) | {"Label": zipf(rng, classes, rows, 1)},
        {},
    )


LARGE = {
    **{f"{kind}-{width}": pool(kind, width) for kind in ("SQRT", "MAX", "LAST") for width in (3, 77)},
    **{f"{kind}-padded": padded_pool(kind) for kind in ("AVERAGE", "MAX")},
    "bags-weighted": bags("SUM"),
    "bags-max-sparse": bags("MAX", is_sparse=True, padding_idx=1),
    "default-tree": tree(False),
    "huffman-tree-sparse": tree(True, is_sparse=True),
    "sample-logits": logits("sample-logits", "Labels", 600, 5003, num_samples=700, uniq=False),
    "softmax": logits("softmax-cross-entropy", "Label", 20, 131_073),
    "softmax-documents": documents,
    "sampled-softmax": sampled(),
    "sampled-softmax-sparse": sampled(is_sparse=True, uniq=False),
    "head-many-rows": head(1500, 2500),
    "head-many-classes": head(40, 90_001),
    "cross-entropy": lambda rng: (
        "cross-entropy",
        {"X": rng.random((90_001, 9)), "Label": zipf(rng, 9, 90_001, 1)},
        {},
    ),
    "shard-index": lambda rng: (
        "shard-index",
        {"X": zipf(rng, 999, 700_001)},
        {"index_num": 999, "nshards": 4, "shard_id": 0},
    ),
}


def large(name, dtype="float32"):
    operator, tensors, attrs = LARGE[name](np.random.default_rng(zlib.crc32(name.encode())))
    return Conformance(ops.find(operator)[0], Case(name, tensors, attrs), dtype).problem()
