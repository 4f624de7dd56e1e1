"""Random shapes and block sizes against the references; large ones for the paths that share work between threads."""

from functools import cache

import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from inputs import LARGE, large

import opcli
from opcli import ops
from opcli.checks.conformance import Conformance, directions
from opcli.checks.reference import reference
from opcli.ops.case import Case, offsets
from opcli.ops.sequence_pool import cpu as pool_cpu

seeds = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(["f4", "f8"])
widths = st.one_of(st.integers(0, 20), st.sampled_from([31, 32, 33, 63, 64, 65, 130, 300]))
memories = st.sampled_from([1, 3000, 40_000, None])
compats = st.sampled_from([None, "paddle"])


def agree(name, tensors, rng, dtype, memory, compat=None, **attrs):
    operator = ops.find(name)[0]
    problem = Conformance(operator, Case(str(rng.integers(99)), tensors, attrs), dtype, bool(compat)).problem()
    for grad in directions(operator):
        results = opcli.run(name, problem.inputs(grad), grad=grad, memory=memory, compat=compat, **attrs)
        assert_close(results, reference(problem, grad), slack=5)


@pytest.mark.parametrize("pooltype", ["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"])
@given(seeds, dtypes, widths, st.lists(st.sampled_from([0, 0, 1, 2, 5, 33, 300]), max_size=7), memories, compats)
def test_sequence_pool(pooltype, rng, dtype, width, lengths, memory, compat):
    x = rng.normal(size=(sum(lengths), width)).round(1)  # with ties
    if pooltype == "MAX":
        x = np.where(rng.random(x.shape) < 0.02, rng.choice([np.nan, np.inf, -np.inf], x.shape), x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_cpu, "PIECE", 1)  # 32 rows, so that 300 are long
        tensors = {"X": x + 0.01, "X@LOD0": offsets(lengths)}
        agree("sequence-pool", tensors, rng, dtype, memory, compat, pooltype=pooltype, pad_value=0.5)


@given(seeds, dtypes, st.integers(0, 90), widths, st.integers(2, 70_000), st.booleans(), memories, compats)
def test_default_tree(rng, dtype, rows, width, classes, is_sparse, memory, compat):
    classes = classes if width < 8 else classes % 300 + 2
    tensors = {"X": rng.normal(size=(rows, width)), "W": rng.normal(size=(classes - 1, width)) / (1 + width) ** 0.5}
    tensors |= {"Label": rng.integers(0, classes, (rows, 1)), "Bias": rng.normal(size=(classes - 1, 1))}
    agree("hsigmoid", tensors, rng, dtype, memory, compat, num_classes=classes, is_sparse=is_sparse)


@given(seeds, dtypes, st.integers(1, 40), widths, st.integers(0, 40), st.booleans(), memories, compats)
def test_custom_tree(rng, dtype, rows, width, depth, is_sparse, memory, compat):
    live = np.arange(depth) < rng.integers(0, depth + 1, (rows, 1))
    tensors = {"X": rng.normal(size=(rows, width)), "W": rng.normal(size=(25, width)) / (1 + width) ** 0.5}
    tensors |= {
        "PathTable": np.where(live, rng.integers(0, 25, live.shape), -3),
        "PathCode": rng.integers(0, 2, live.shape),
    }
    agree("hsigmoid", tensors, rng, dtype, memory, compat, is_sparse=is_sparse)


@given(seeds, dtypes, st.integers(0, 9), st.integers(1, 400), st.integers(0, 4), st.integers(-(2**40), 2**40), memories)
def test_sample_logits(rng, dtype, rows, classes, true, seed, memory):
    tensors = {"Logits": rng.normal(size=(rows, classes)), "Labels": rng.integers(0, classes, (rows, true))}
    attrs = {
        "num_samples": int(rng.integers(1, classes + 1)),
        "uniq": seed % 3 > 0,
        "remove_accidental_hits": seed % 5 > 0,
    }
    agree("sample-logits", tensors, rng, dtype, memory, seed=seed, **attrs)


@given(seeds, dtypes, st.integers(0, 200), st.integers(1, 50), memories)
def test_cross_entropy(rng, dtype, rows, classes, memory):
    tensors = {"X": rng.random((rows, classes)) ** 9, "Label": rng.integers(0, classes, (rows, 1))}
    agree("cross-entropy", tensors, rng, dtype, memory)


@given(
    seeds, st.sampled_from(["i4", "i8", "u2"]), st.integers(0, 99), st.integers(1, 60_000), st.integers(1, 70), memories
)
def test_shard_index(rng, dtype, rows, index_num, nshards, memory):
    attrs = {"index_num": index_num, "nshards": nshards, "shard_id": int(rng.integers(nshards))}
    agree("shard-index", {"X": rng.integers(0, index_num, (rows, 3)).astype(dtype)}, rng, "f8", memory, **attrs)


@given(
    seeds,
    dtypes,
    st.integers(0, 5),
    st.one_of(st.integers(1, 40), st.integers(2040, 7000)),
    st.integers(1, 3),
    memories,
)
def test_softmax_cross_entropy(rng, dtype, rows, classes, true, memory):
    logits = rng.normal(size=(rows, classes)) * 3 + np.linspace(0, rng.integers(-9, 9), classes)
    agree(
        "softmax-cross-entropy", {"Logits": logits, "Label": rng.integers(0, classes, (rows, true))}, rng, dtype, memory
    )


@given(seeds, dtypes, st.integers(0, 30), widths, st.integers(2, 900), st.integers(1, 3), st.booleans(), memories)
def test_sampled_softmax_loss(rng, dtype, rows, width, classes, true, flag, memory):
    tensors = {"X": rng.normal(size=(rows, width)), "W": rng.normal(size=(classes, width)) / (1 + width) ** 0.5}
    tensors |= {"Labels": rng.integers(0, classes, (rows, true)), "Bias": rng.normal(size=(classes, 1))}
    attrs = {"num_samples": int(rng.integers(1, classes + 1)), "is_sparse": flag, "uniq": rows % 3 > 0}
    agree("sampled-softmax-loss", tensors, rng, dtype, memory, **attrs)


@given(seeds, st.integers(1, 5), st.integers(1, 9), st.booleans(), st.booleans(), memories)
def test_padded_losses(rng, sequences, length, shift, masked, memory):
    lead = sequences, length
    labels = np.where(rng.random(lead) < 0.2, -100, rng.integers(0, 6, lead))
    common = {"X": rng.normal(size=(*lead, 3)), "W": rng.normal(size=(6, 3)), "Label": labels}
    common |= {"Mask": rng.random(lead) < 0.7} if masked else {}
    agree("linear-cross-entropy", common, rng, "f8", memory, shift=shift)
    agree("hsigmoid", common, rng, "f8", memory, shift=shift, num_classes=7, is_sparse=masked)
    common["Labels"] = common.pop("Label")
    agree("sampled-softmax-loss", common, rng, "f8", memory, shift=shift, num_samples=3)


@pytest.mark.parametrize("pooltype", ["SUM", "SQRT", "MAX", "FIRST", "LAST"])
@given(seeds, st.integers(1, 4), st.sampled_from([2, 7, 300]), st.sampled_from([1, 3, 20]), memories)
def test_masked_pooling(pooltype, rng, sequences, length, width, memory):
    mask = rng.random((sequences, length)) < rng.random((sequences, 1)) * 1.5 - 0.25
    table, ids = rng.normal(size=(9, width)), rng.integers(0, 9, mask.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_cpu, "PIECE", 1)
        x = np.where(mask[:, :, None], table[ids], np.nan)
        agree("sequence-pool", {"X": x, "Mask": mask}, rng, "f4", memory, pooltype=pooltype)
        agree(
            "embedding-pool",
            {"Ids": ids, "W": table, "Mask": mask},
            rng,
            "f4",
            memory,
            pooltype=pooltype,
            padding_idx=2,
        )


@given(st.lists(st.integers(0, 50), min_size=2, max_size=7))
def test_no_prefix_code_is_shorter_than_the_huffman_tree(counts):
    def cheapest(weights):  # of all orders of joining
        pairs = [(i, j) for j in range(len(weights)) for i in range(j)]
        rests = (((*weights[:i], *weights[i + 1 : j], *weights[j + 1 :]), weights[i] + weights[j]) for i, j in pairs)
        return min((joined + best(tuple(sorted((*rest, joined)))) for rest, joined in rests), default=0)

    best = cache(cheapest)
    lengths = (opcli.run("huffman-tree", {"Counts": counts})["ClassPathTable"] >= 0).sum(1)
    assert lengths @ counts == best(tuple(counts))
    assert (0.5**lengths).sum() == 1


@pytest.mark.parametrize("name", LARGE)
def test_large_jobs_are_right_and_have_the_same_bits_for_any_threads(name):
    problem = large(name)
    for grad in directions(problem.operator):
        assert_close(one := problem.run(grad, threads=1), reference(problem, grad), slack=2)
        for threads in (2, 7, 7):
            np.testing.assert_equal(problem.run(grad, threads=threads), one)
        assert_close(
            opcli.run(problem.operator.name, problem.inputs(grad), grad=grad, memory="200K", **problem.attrs),
            one,
            slack=2,
        )
