"""What would change a result is never dropped in silence."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import HEAD, POOL, SCE, SCORES, W, cli, refused, run, save
from safetensors.numpy import save_file

import opcli
from opcli.host import arithmetic_dtype

pytestmark = pytest.mark.usefixtures("here")
BATCH, MODEL = {"X": [[0.0]], "Label": [0], "num_classes": 2}, {"W": [[1.0]], "Bias": [3.0]}
WITH_BIAS, WITHOUT = pytest.approx(np.log1p(np.exp(3))), pytest.approx(np.log(2))


def test_a_bias_is_never_left_behind():
    save("in.npz", BATCH), save("model.h5", MODEL), save("torch.h5", {"fc.weight": [[1.0]], "fc.bias": [3.0]})
    refused("hsigmoid", "in.npz", "-i", "W=model.h5:W", saying=["Bias", "--ignore Bias"])
    refused("hsigmoid", "in.npz", "-i", "W=torch.h5:fc.weight", saying="fc.bias")
    refused("hsigmoid", "in.npz", "--epmap", "model.h5", saying="Bias")
    assert run("hsigmoid", "in.npz", "-i", "W=model.h5", "-i", "Bias=model.h5:/Bias")["Out"] == WITH_BIAS
    assert run("hsigmoid", "in.npz", "-i", "W=model.h5:W", "--ignore", "bias")["Out"] == WITHOUT
    assert run("hsigmoid", "in.npz", "--with", "model.h5")["Out"] == WITH_BIAS
    assert run("hsigmoid", "in.npz", "--with", "model.h5", "--ignore", "bias")["Out"] == WITHOUT


@pytest.mark.parametrize(
    ("operator", "tensors", "attrs", "name"),
    [
        (SCE, SCORES, {"label_smoothing": 0.1}, "label_smoothing"),
        (SCE, SCORES, {"axis": 0}, "axis"),
        (SCE, SCORES | {"sample_weight": [1, 2, 3]}, {}, "sample_weight"),
        (SCE, SCORES | {"CustomizedSamples": [1, 2, 3]}, {}, "CustomizedSamples"),
        ("sample-logits", SCORES, {"num_samples": 2, "ignore_index": 0}, "ignore_index"),
        ("sample-logits", SCORES | {"attention_mask": [1, 1, 0]}, {"num_samples": 2}, "attention_mask"),
        ("linear-cross-entropy", HEAD | {"W": W}, {"soft_label": True}, "soft_label"),
        ("sequence-pool", POOL | {"per_sample_weights": [1, 2, 3]}, {}, "per_sample_weights"),
    ],
)
@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_what_would_change_the_result_is_refused_until_ignored(operator, tensors, attrs, name, suffix):
    source = save("in" + suffix, tensors, attrs)
    refused(operator, source, saying=f"--ignore {name}")
    assert name in cli("run", operator, source, "--ignore", name, "--json").json["ignored"]


def test_neutral_values_are_not_refused():
    assert run(SCE, save("in.h5", SCORES, {"axis": 1, "label_smoothing": 0.0, "soft_label": False}))["Loss"].shape == (
        3,
        1,
    )


def test_all_that_is_unused_is_listed_and_a_misspelt_ignore_refused():
    args = "sequence-pool", save("in.h5", POOL, {"pool_kind": "max"}), "--with", save("more.npz", {"table": W})
    assert cli("run", *args, "--json").json["ignored"] == ["more.npz: table", "pool_kind"]
    refused(*args, "--ignore", "atention_mask", saying="no such tensor")


@pytest.mark.parametrize(
    ("model", "left_behind"),
    [
        ({"hs_0.w_0": W, "hs_0.b_0": W[:, 0]}, "hs_0.b_0"),
        ({"embed_tokens.weight": W, "lm_head.bias": W[:, 0]}, "lm_head.bias"),
        ({"shared.weight": W, "final_logits_bias": W[:, :1].T}, "final_logits_bias"),
        ({"head.weight": W, "norm.weight": W[:, 0], "norm.bias": W[:, 0], "counts": W[:, 0], "fc.bias": W[0]}, None),
    ],
)
def test_a_bias_is_not_left_behind(model, left_behind):
    save_file({name: value.copy() for name, value in model.items()}, "model.safetensors")
    args = "linear-cross-entropy", save("in.npz", HEAD), "-i", f"W=model.safetensors:{next(iter(model))}"
    if left_behind:
        refused(*args, saying=left_behind)
        assert (
            run(*args, "-i", f"Bias=model.safetensors:{left_behind}")["Loss"] != run(*args, "--ignore", "Bias")["Loss"]
        ).all()
    else:
        assert run(*args)["Loss"].shape == (2, 1)


def test_a_config_that_caps_the_logits():
    os.mkdir("model"), save_file({"lm_head.weight": W}, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps({"final_logit_softcapping": 30.0}))
    for place in ("model", "model/model.safetensors"):
        args = "linear-cross-entropy", save("in.npz", HEAD), "-i", f"W={place}:lm_head.weight"
        refused(*args, saying="final_logit_softcapping"), run(*args, "--ignore", "final_logit_softcapping")


def test_uint16_must_be_explained():
    source = save("in.npz", SCORES | {"Logits": SCORES["Logits"].astype(arithmetic_dtype("bfloat16")).view("u2")})
    refused(SCE, source, saying="--uint16")
    np.testing.assert_array_equal(run(SCE, source, "--uint16", "bfloat16")["Loss"], opcli.run(SCE, SCORES)["Loss"])
    assert run(SCE, source, "--uint16", "integer")["Loss"].dtype == "f8"
