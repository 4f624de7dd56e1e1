"""What is particular to an operator: exact values, and sums that must not drift."""

from itertools import islice

import numpy as np
import pytest
from helpers import POOL, SAMPLES, cli, load, run

import opcli
from opcli.ops.sample_logits.reference import mt19937_64

DUMP = {"Samples": [[2, 0, 2]], "SampledLogits@GRAD": np.float32([[1, 2, 4]])}
ONES = np.ones((3, 2))
TREE = {"X": ONES, "W": ONES, "Label": [0, 1, 2]}
SHARDS = {"X": np.int32([1]), "index_num": 4, "nshards": 2, "shard_id": 0}


def test_the_reference_generator_is_the_standard_one():
    assert next(islice(mt19937_64(5489), 9999, None)) == 9981545732273789042  # the C++ standard's check value


@pytest.mark.parametrize("width", [1, 17])
@pytest.mark.parametrize("memory", ["1M", None])
def test_long_float32_sums_do_not_drift(width, memory):
    rows = 20_000_000 // width
    tensors = {"X": np.full((rows, width), 0.1, "f4"), "X@LOD0": [0, rows]}
    np.testing.assert_allclose(
        opcli.run("sequence-pool", tensors, pooltype="SUM", memory=memory)["Out"], rows / 10, 5e-7
    )


def test_the_gradient_at_the_root_does_not_drift():
    rows = 3_000_000
    tensors = {
        "X": np.full(rows, 0.2, "f4"),
        "W": np.float32([0]),
        "Bias": np.float32([0]),
        "Label": np.zeros(rows, int),
    }
    results = opcli.run("hsigmoid", tensors, num_classes=2, grad_ones=True, memory="2M")
    np.testing.assert_allclose([results["W@GRAD"].item(), results["Bias@GRAD"].item()], [rows / 10, rows / 2], 1e-6)


def test_many_repeats_of_a_sample_do_not_drift():
    dump = {
        "Samples": np.zeros((1, 10**6), int),
        "LogitsDim": [1, 2],
        "SampledLogits@GRAD": np.full((1, 10**6), 0.1, "f4"),
    }
    np.testing.assert_allclose(opcli.run("sample-logits-grad", dump)["Logits@GRAD"], [[1e5, 0]], 1e-7)


@pytest.mark.parametrize(("compat", "total"), [(None, 1), ("paddle", 0.75)])
def test_class_probabilities(compat, total):
    tensors = {"X": np.ones(6), "W": np.zeros(5), "Label": np.arange(6)}
    assert np.exp(-opcli.run("hsigmoid", tensors, num_classes=6, compat=compat)["Out"]).sum() == pytest.approx(
        total, 1e-14
    )


@pytest.mark.parametrize(("flags", "mean"), [([], 5.58), (["--compat", "paddle"], 9.39)])
def test_the_real_word2vec_loss(flags, mean):
    report = cli("run", "hsigmoid", SAMPLES / "word2vec-huffman.h5", "--no-output", "--json", *flags).json
    assert report["loss"]["mean"] == pytest.approx(mean, abs=0.005)


def test_confident_losses_and_gradients_keep_their_digits():
    tiny = np.exp(-20)
    tree = {"X": np.float32([20, -20]), "W": np.float32([1]), "Label": [1, 0], "num_classes": 2}
    np.testing.assert_allclose(opcli.run("hsigmoid", tree)["Out"], tiny, 1e-6)
    np.testing.assert_allclose(opcli.run("hsigmoid", tree, grad_ones=True)["X@GRAD"], [[-tiny], [tiny]], 1e-6)
    logits = {"Logits": np.float32([[20, 0]]), "Label": [0]}
    np.testing.assert_allclose(opcli.run("softmax-cross-entropy", logits)["Loss"], tiny, 1e-6)
    np.testing.assert_allclose(
        opcli.run("softmax-cross-entropy", logits, grad_ones=True)["Logits@GRAD"], [[-tiny, tiny]], 1e-6
    )


def test_the_cross_entropy_gradient_at_probability_zero():
    tensors = {"X": [[0.0], [0.0], [np.nan]], "Label": [0, 0, 0], "Y@GRAD": [-2, 0, 0]}
    assert opcli.run("cross-entropy-grad", tensors)["X@GRAD"].tolist() == [[1e20], [0], [0]]


@pytest.mark.parametrize("dims", [[1, 4], np.empty((1, 4, 0), "f4")])
def test_a_dump_without_logits_takes_the_gradients_type(dims):
    dx = opcli.run("sample_logits_grad", {**DUMP, "LogitsDim": dims})["Logits@GRAD"]
    assert dx.tolist() == [[2, 0, 5, 0]] and dx.dtype == "f4"


def test_a_stored_max_index_is_used_as_it_is():
    dump = {**POOL, "MaxIndex": [[0, 1], [2, 2]]}
    assert opcli.run("sequence-pool", dump, grad_ones=True, pooltype="max")["X@GRAD"].tolist() == [
        [1, 0],
        [0, 1],
        [1, 1],
    ]
    assert opcli.run("sequence-pool", dump, grad_ones=True, pooltype="sum", ignore="MaxIndex")["X@GRAD"].all()


@pytest.mark.parametrize(
    ("x", "w", "incoming", "result"),
    [
        ("f4", "f4", "f8", "f4"),
        ("f4", "f8", "f4", "f8"),
        ("f2", "f4", "i8", "f4"),
        ("i1", "f4", "f4", "f8"),
        (">f4", "f2", "f2", "f4"),
    ],
)
def test_float_types(x, w, incoming, result):
    tensors = {**TREE, "X": ONES.astype(x), "W": ONES.astype(w), "Out@GRAD": np.ones(3, incoming), "num_classes": 4}
    assert {value.dtype for value in opcli.run("hsigmoid-grad", tensors).values()} == {np.dtype(result)}


def test_a_scalar_is_sharded_too():
    assert opcli.run("shard-index", {**SHARDS, "X": 1})["Out"].shape == ()


def test_sample_logits_feeds_the_softmax_as_the_fused_loss_does(here, rng):
    x, w, labels = rng.normal(size=(4, 3)), rng.normal(size=(20, 3)), rng.integers(0, 5, (4, 2))
    np.savez("in.npz", Logits=x @ w.T, Labels=labels, X=x, W=w, num_samples=9, seed=3)
    sampled = run("sample-logits", "in.npz", to="sampled.h5")
    fused = run("sampled-softmax-loss", "in.npz")["Loss"]
    np.testing.assert_allclose(run("softmax-cross-entropy", "sampled.h5")["Loss"], fused, 1e-13)
    with pytest.warns(opcli.UnusedWarning, match="Label"):
        np.testing.assert_allclose(
            opcli.run("softmax-cross-entropy", sampled | {"Label": labels})["Loss"], fused, 1e-13
        )


def test_the_huffman_tree_is_as_short_as_gensims():
    counts = load(SAMPLES / "word2vec-huffman.h5")["Counts"]
    assert (opcli.run("huffman-tree", {"Counts": counts})["ClassPathTable"] >= 0).sum(1) @ counts == 537_745


def test_a_slope_that_overflows_float32_stays_finite():
    tensors = {"X": np.float32([[1e-42, 1]]), "Label": [0]}
    assert opcli.run("cross-entropy", tensors, grad_ones=True)["X@GRAD"].tolist() == [[np.float32(-1e20), 0]]
