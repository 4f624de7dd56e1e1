"""Metrics and divergences beyond their cases: generated inputs, ties, and the digits of models that nearly agree."""

import numpy as np
import pytest
from helpers import LCE, ROOT, SCE, assert_metrics, log_softmax, refused, run, scored_head
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import opcli
from opcli.kernels.launch import Threads

pytestmark = pytest.mark.usefixtures("dirty_buffers")
KL, LINEAR_KL = "kl-divergence", "linear-kl-divergence"


@pytest.fixture
def small_panels(monkeypatch):
    monkeypatch.setattr(Threads, "panel_bytes", 4096)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    classes=st.sampled_from([1, 2, 16, 37, 2048, 5000]),
    panel=st.sampled_from([4096, 1 << 23]),
)
def test_metrics_equal_those_of_a_sort(seed, classes, panel):
    head, logits = scored_head(np.random.default_rng(seed), classes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Threads, "panel_bytes", panel)
        for operator, tensors in (LCE, head), (SCE, {"Logits": logits, "Label": head["Label"]}):
            for memory in (None, 900):
                assert_metrics(
                    opcli.run(operator, tensors, shift=False, metrics=True, memory=memory), logits, head["Label"], 1e-5
                )


def test_rank_0_is_the_prediction_also_where_rounding_decides(rng, small_panels):
    w = np.tile(rng.standard_normal((1, 300), "f4"), (700, 1)) * (1 + rng.standard_normal((700, 300), "f4") * 1e-7)
    tensors = {"X": rng.standard_normal((200, 300), "f4"), "W": w}
    predicted = opcli.run(LCE, tensors | {"Label": np.zeros(200, int)}, outputs=["Prediction"])["Prediction"]
    labels = np.where(rng.random((200, 1)) < 0.5, predicted, rng.integers(0, 700, (200, 1)))
    results = opcli.run(LCE, tensors | {"Label": labels}, metrics=True)
    np.testing.assert_array_equal(results["Rank"] == 0, results["Prediction"] == labels)
    assert 50 < (results["Rank"] == 0).sum() < 150


def test_metrics_follow_the_scale_and_the_cap_and_come_beside_gradients(rng, small_panels):
    head, _ = scored_head(rng, 300, "f8")
    head["Bias"] = np.zeros(300)
    capped = 9 * np.tanh(-0.5 * (head["X"] @ head["W"].T) / 9)
    settings = {"logit_scale": -0.5, "softcap": 9.0, "shift": False, "metrics": True}
    results = opcli.run(LCE, head, grad_ones=True, outputs=["Loss", "X@GRAD"], **settings)
    assert_metrics(results, capped, head["Label"], 1e-12)
    np.testing.assert_array_equal(results["X@GRAD"], opcli.run(LCE, head, grad_ones=True, **settings)["X@GRAD"])


def test_smoothing_changes_the_loss_and_no_metric(rng):
    tensors = {"Logits": rng.normal(size=(4, 9)), "Label": [3, 2, 8, 0]}
    both = opcli.run(SCE, tensors, metrics=True, label_smoothing=0.2)
    expected = opcli.run(SCE, tensors, metrics=True) | opcli.run(SCE, tensors, label_smoothing=0.2)
    np.testing.assert_equal(both, expected)


@pytest.mark.parametrize("classes", [3, 100])
def test_a_row_without_a_softmax_has_no_prediction(classes):
    logits = np.pad([[5, np.nan], [np.inf, 0], [-np.inf] * 2], [(0, 0), (0, classes - 2)], constant_values=-np.inf)
    results = opcli.run(SCE, {"Logits": logits, "Label": [0, 0, 0]}, metrics=True)
    assert results["Prediction"].tolist() == results["Rank"].tolist() == [[-1], [0], [-1]]
    np.testing.assert_equal(results["Entropy"].ravel(), [np.nan, 0, np.nan])
    np.testing.assert_equal(results["LogSumExp"].ravel(), [np.nan, np.inf, -np.inf])
    with pytest.raises(opcli.InputError, match=r"Label\[2, 0\] is 100"):
        opcli.run(SCE, {"Logits": logits, "Label": [0, 0, 100]}, metrics=True)


def test_several_labels_have_no_metrics():
    with pytest.raises(opcli.InputError, match="one hard label"):
        opcli.run(SCE, {"Logits": np.ones((1, 9)), "Label": [[2, 3]]}, metrics=True)


def divergence(logits, target):
    """In extended precision, from terms that are never negative."""
    logs = [np.longdouble(each) - np.longdouble(each).max(1, keepdims=True) for each in (target, logits)]
    log_p, log_q = (each - np.log(np.exp(each).sum(1, keepdims=True)) for each in logs)
    return (np.exp(log_p) * (np.expm1(log_q - log_p) - (log_q - log_p))).sum(1, keepdims=True).astype("f8")


@pytest.mark.parametrize("classes", [3, 1000, 50_000])
@pytest.mark.parametrize("spread", [0.1, 3, 12])
@pytest.mark.parametrize("apart", [3e-4, 0.03, 1, 20])
def test_a_divergence_keeps_its_digits(rng, classes, spread, apart):
    target = np.sort(spread * rng.standard_normal((6, classes), "f4"))  # so that the maximum keeps rising
    logits = target + np.float32(apart) * rng.standard_normal(target.shape, "f4") + np.float32([[0], [7]] * 3)
    found = opcli.run(KL, {"Logits": logits, "TargetLogits": target})["Loss"]
    np.testing.assert_allclose(found, divergence(logits, target), 1e-2 if apart < 0.01 else 1e-3, 1e-17)


def test_models_that_nearly_agree_keep_their_digits_across_panels(rng, small_panels):
    x, w = np.eye(8, dtype="f4"), 3 * rng.standard_normal((5000, 8), "f4")
    rounded = w + np.float32(5e-4) * rng.standard_normal(w.shape, "f4")
    found = opcli.run(LINEAR_KL, {"X": x, "W": rounded, "TargetX": x, "TargetW": w})["Loss"]
    np.testing.assert_allclose(found, divergence(rounded.T, w.T), 1e-2)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_equal_models_give_exactly_0(rng, dtype, small_panels):
    x, w = rng.normal(size=(5, 9)).astype(dtype), (4 * rng.normal(size=(4500, 9))).astype(dtype)
    for operator, tensors in (KL, {"Logits": x @ w.T}), (LINEAR_KL, {"X": x, "W": w}):
        both = tensors | {f"Target{name}": value for name, value in tensors.items()}
        results = opcli.run(operator, both) | opcli.run(operator, both, grad_ones=True)
        assert results.pop("SameTop").all() and not any(values.any() for values in results.values())


def test_a_class_that_only_the_target_allows_is_infinite_however_unlikely():
    target = np.float32([[0, -200], [0, -1e20], [0, -np.inf]])
    found = opcli.run(KL, {"Logits": np.float32([[0, -np.inf]] * 3), "TargetLogits": target})["Loss"]
    assert found.ravel().tolist() == [np.inf, 0, 0]


def test_a_divergence_needs_shift_only_for_a_loss_mask(rng):
    tensors = {"Logits": rng.normal(size=(1, 3, 4)), "TargetLogits": rng.normal(size=(1, 3, 4))}
    assert opcli.run(KL, tensors)["SequenceRows"].item() == 3
    with pytest.raises(opcli.InputError, match="shift"):
        opcli.run(KL, tensors | {"loss_mask": [[0, 0, 1]]})
    assert (opcli.run(KL, tensors | {"loss_mask": [[0, 0, 1]]}, shift=True)["Loss"] > 0).ravel().tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("memory", ["128M", "8K"])
def test_two_models_from_their_folders(here, memory):
    own, target = (ROOT / "tests" / "recorded" / "models" / form for form in ("bias", "cap"))
    dumps = [np.load(folder / "dump.npz") for folder in (own, target)]
    head, embedding = load_file(own / "model.safetensors"), load_file(target / "model.safetensors")
    logits = dumps[0]["last_hidden_state"] @ head["lm_head.weight"].T + head["lm_head.bias"]
    capped = 4 * np.tanh(dumps[1]["last_hidden_state"] @ embedding["model.embed_tokens.weight"].T / 4)
    expected = (np.exp(log_softmax(capped)) * (log_softmax(capped) - log_softmax(logits))).sum(-1)
    models = "--model", own, "--target-model", target, "--memory", memory
    args = LINEAR_KL, own / "dump.npz", "-i", f"TargetX={target}/dump.npz:last_hidden_state", *models
    refused(*args, saying="belong to other tokens")
    found = run(*args, "--ignore", "input_ids")
    np.testing.assert_allclose(found["Loss"][..., 0], expected * dumps[0]["attention_mask"], 1e-4)


def test_top_k_of_a_huffman_tree_is_what_hierarchical_sigmoid_scores_best(rng):
    model = opcli.run("huffman-tree", {"Counts": 10**6 // np.arange(1, 900) ** 2}) | {
        "W": rng.normal(size=(898, 20)) / 9
    }
    x = rng.normal(size=(3, 20))
    losses = opcli.run("hsigmoid", model | {"X": x.repeat(899, 0), "Label": np.tile(np.arange(899), 3)})["Out"].reshape(
        3, -1
    )
    found = opcli.run("hierarchical-top-k", model | {"X": x}, k=200)
    np.testing.assert_array_equal(found["Classes"], np.argsort(losses)[:, :200])
    np.testing.assert_allclose(found["LogProbabilities"], -np.sort(losses)[:, :200], 1e-12)


def test_top_k_never_reads_a_branch_that_cannot_win():
    w = np.full((1023, 1), -5.0)  # each step leads towards class 0
    for level in range(4, 10):
        w[3 * 2 ** (level - 1) - 1 : 2 ** (level + 1) - 1] = np.nan  # the other half of the tree
    assert opcli.run("hierarchical-top-k", {"X": [[1.0]], "W": w}, num_classes=1024)["Classes"].item() == 0
