"""Inputs that are large enough to be shared between threads, cut into pieces, and spread over a GPU."""

import numpy as np

import opcli
from opcli.ops.case import offsets, zipf


def with_gradient(operator, tensors, attrs, rng, dtype, device="cpu"):
    tensors = {name: value.astype(dtype) if value.dtype.kind == "f" else value for name, value in tensors.items()}
    if operator.differentiated:
        shape = opcli.run(operator.name, tensors, device=device, **attrs)[operator.differentiated].shape
        tensors[operator.incoming.name] = rng.normal(size=shape).astype(dtype)
    return tensors


def pool(pooltype, width):
    def build(rng):
        long = 1_500_000 // width
        lengths = np.concatenate([rng.integers(0, 9, 3000), [long, 0, 700], rng.integers(0, 40, 500), [long + 1, 0]])
        x = rng.normal(size=(lengths.sum(), width)).round(2)
        return "sequence-pool", {"X": x, "X@LOD0": offsets(lengths)}, {"pooltype": pooltype}

    return build


def tree(custom, **attrs):
    def build(rng):
        classes, rows, width = 3001, 9000, 83
        tensors = {"X": rng.normal(size=(rows, width)), "W": rng.normal(size=(classes - 1, width)) / 9}
        tensors |= {"Bias": rng.normal(size=(classes - 1, 1)), "Label": zipf(rng, classes, rows, 1)}
        tensors |= opcli.run("huffman-tree", {"Counts": 1 / np.arange(1, classes + 1)}) if custom else {}
        return "hsigmoid", tensors, {"num_classes": classes, **attrs}

    return build


def logits(operator, **attrs):
    return lambda rng: (
        operator,
        {"Logits": rng.normal(size=(600, 5003)), "Label" + "s" * bool(attrs): zipf(rng, 5003, 600, 2)},
        attrs,
    )


def sampled(**attrs):
    def build(rng):
        tensors = {
            "X": rng.normal(size=(3000, 37)),
            "W": rng.normal(size=(4000, 37)) / 6,
            "Bias": rng.normal(size=(4000, 1)),
        }
        return "sampled-softmax-loss", tensors | {"Labels": zipf(rng, 4000, 3000, 2)}, {"num_samples": 1100, **attrs}

    return build


LARGE = {
    **{f"{kind}-{width}": pool(kind, width) for kind in ("SUM", "SQRT", "MAX", "LAST") for width in (3, 77)},
    "default-tree": tree(False),
    "huffman-tree-sparse": tree(True, is_sparse=True),
    "sample-logits": logits("sample-logits", num_samples=700, uniq=False),
    "softmax": logits("softmax-cross-entropy"),
    "sampled-softmax": sampled(),
    "sampled-softmax-sparse": sampled(is_sparse=True, uniq=False),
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

ONES = np.ones((3, 2))
_TREE = {"X": ONES, "W": ONES}
_CUSTOM = {**_TREE, "PathTable": [[0, 1], [1, -1], [2, 0]], "PathCode": [[0, 1], [1, -1], [1, 1]]}
_OWN = {
    "Logits": ONES,
    "Labels": [0, 1, 1],
    "CustomizedSamples": [[0, 1], [1, 1], [1, 0]],
    "CustomizedProbabilities": ONES,
}
_MAX = {"X": ONES, "X@LOD0": [0, 0, 2, 3], "Out@GRAD": ONES, "pooltype": "MAX"}
_CLASSES = {**_TREE, "Label": [0, 1, 1], "ClassPathTable": [[0], [1]], "ClassPathCode": [[0], [1]]}

# What only the kernels notice, on every device: (operator, tensors and attributes, the message).
BAD_VALUES = [
    ("cross-entropy", {"X": ONES, "Label": [0, 1, 7]}, "Label[2, 0] is 7, outside [0, 2)"),
    ("cross-entropy-grad", {"X": ONES, "Label": [0, -1, 0], "Y@GRAD": [1, 1, 1]}, "Label[1, 0] is -1"),
    ("cross-entropy", {"X": ONES, "Label": [1, 1, 2]}, "1-based"),
    ("cross-entropy", {"X": [[0.5], [1.02]], "Label": [0, 0]}, "X[1, 0] is 1.02, which is not a probability"),
    ("cross-entropy-grad", {"X": [[-0.25]], "Label": [0], "Y@GRAD": [1]}, "logits"),
    ("shard-index", {"X": [[[1, 2], [3, 9]]], "index_num": 9, "nshards": 2, "shard_id": 0}, "X[0, 1, 1] is 9"),
    ("shard-index", {"X": [0] * 40 + [-2], "index_num": 9, "nshards": 2, "shard_id": 0}, "X[40] is -2"),
    ("hsigmoid", {**_TREE, "Label": [0, 3, 1], "num_classes": 3}, "Label[1, 0] is 3, outside [0, 3)"),
    ("hsigmoid-grad", {**_TREE, "Label": [0, 1, -9], "num_classes": 3, "Out@GRAD": [1, 1, 1]}, "Label[2, 0] is -9"),
    ("hsigmoid-grad", {**_TREE, "Label": [0, 1, 5], "num_classes": 3, "Out@GRAD": [1, 1, 1], "is_sparse": 1}, "is 5"),
    ("hsigmoid", {**_CUSTOM, "PathTable": [[0, 1], [1, -1], [2, 8]]}, "PathTable[2, 1] is 8, outside [0, 3)"),
    (
        "hsigmoid-grad",
        {**_CUSTOM, "PathTable": [[0, 1], [1, -1], [2, 8]], "Out@GRAD": [1, 1, 1], "is_sparse": 1},
        "is 8",
    ),
    ("hsigmoid", {**_CUSTOM, "PathTable": [[0, 1], [-1, 1], [2, 0]]}, "PathTable[1, 1] is 1, after a negative"),
    ("hsigmoid", {**_CUSTOM, "PathCode": [[0, 1], [1, 5], [2, 1]]}, "PathCode[2, 0] is 2"),
    ("hsigmoid", {**_CLASSES, "Label": [0, 1, 2]}, "Label[2, 0] is 2, outside [0, 2)"),
    (
        "hsigmoid-grad",
        {**_CLASSES, "ClassPathTable": [[0], [6]], "Out@GRAD": [1, 1, 1], "is_sparse": 1},
        "Table[1, 0] is 6",
    ),
    (
        "hsigmoid-grad",
        {**_CUSTOM, "Out@GRAD": [1, 1, 1], "PreOut": [[2.127, 2.127]] * 2 + [[2.127, 2.14]]},
        "PreOut[2, 1]",
    ),
    ("hsigmoid-grad", {**_CUSTOM, "Out@GRAD": [1, 1, 1], "PreOut": ONES * np.nan}, "lost its Bias"),
    ("sample-logits", {"Logits": ONES, "Labels": [0, 0, 2], "num_samples": 1}, "Labels[2, 0] is 2"),
    ("sample-logits", {"Logits": ONES, "Labels": [0, -1, 0], "num_samples": 2}, "Labels[1, 0] is -1"),
    ("sample-logits", {**_OWN, "CustomizedSamples": [[0, 1], [1, 4], [1, 0]]}, "CustomizedSamples[1, 1] is 4"),
    ("sample-logits", {**_OWN, "Labels": [0, 1, 0]}, "CustomizedSamples[2, 0] is 1, but its first"),
    ("sample-logits-grad", {**_OWN, "Labels": [0, 1, 0], "SampledLogits@GRAD": ONES}, "must equal Labels"),
    ("sample-logits", {**_OWN, "CustomizedProbabilities": -ONES}, "CustomizedProbabilities[0, 0] is -1"),
    (
        "sample-logits-grad",
        {"Samples": [[0], [5]], "LogitsDim": [2, 5], "SampledLogits@GRAD": [1, 1]},
        "Samples[1, 0] is 5",
    ),
    (
        "sequence-pool-grad",
        {**_MAX, "MaxIndex": [[-1, -1], [0, 2], [2, 2]]},
        "MaxIndex[1, 1] is 2, but sequence 1 holds",
    ),
    ("sequence-pool-grad", {**_MAX, "MaxIndex": [[-1, 0], [0, 1], [2, 2]]}, "must be -1"),
    ("softmax-cross-entropy", {"Logits": ONES, "Label": [[0, 0], [0, 1], [1, 4]]}, "Label[2, 1] is 4"),
    ("softmax-cross-entropy-grad", {"Logits": ONES, "Label": [0, -100, 1], "Loss@GRAD": [1, 1, 1]}, "is -100"),
    ("sampled-softmax-loss", {**_TREE, "Labels": [0, 1, 3], "num_samples": 1}, "Labels[2, 0] is 3, outside [0, 3)"),
    ("sampled-softmax-loss-grad", {**_TREE, "Labels": [0, -1, 1], "num_samples": 1, "Loss@GRAD": [1, 1, 1]}, "is -1"),
]
