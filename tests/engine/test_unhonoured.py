"""What would change a result is never dropped in silence."""

import numpy as np
import pytest
from helpers import HEAD, LCE, POOL, SCE, SCORES, W, cli, refused, run, save
from safetensors.numpy import save_file

import opcli
from opcli.host import arithmetic_dtype

pytestmark = pytest.mark.usefixtures("here")
BATCH, MODEL = {"X": [[0.0]], "Label": [0], "num_classes": 2}, {"W": [[1.0]], "Bias": [3.0]}
BAG = {"Ids": [1, 2], "lod": [0, 2], "W": W}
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
        ("cross-entropy", {"X": [[0.5, 0.5]], "Label": [1]}, {"label_smoothing": 0.1}, "label_smoothing"),
        ("cross-entropy", {"X": [[0.5, 0.5]], "Label": [1]}, {"axis": 0}, "axis"),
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


@pytest.mark.parametrize(
    "beside",
    [
        ["lm_head.weight_scale"],
        ["lm_head.SCB"],
        ["lm_head.weight.absmax"],
        ["lm_head.lora_A.weight", "lm_head.lora_B.weight"],
        ["base_model.model.lm_head.weight"],
        ["lm_head.dense.weight"],
    ],
)
def test_the_rest_of_a_layer_is_not_left_behind(beside):
    save_file({"lm_head.weight": W} | {name: W[:, :1].copy() for name in beside}, "model.safetensors")
    args = LCE, save("in.npz", HEAD), "-i", "W=model.safetensors:lm_head.weight"
    refused(*args, saying=[f"--ignore {name}" for name in beside])
    refused(*args, "--ignore", "config.json", saying=beside[0])
    run(*args, *(word for name in beside for word in ("--ignore", name)))


def test_a_layer_is_found_in_a_group_among_files_and_in_a_call():
    source = save("in.npz", HEAD)
    save("model.h5", {"fc/weight": W, "fc/zero_point": 3, "other/weight": W})
    refused(LCE, source, "-i", "W=model.h5:fc/weight", saying="zero_point")
    run(LCE, source, "-i", "W=model.h5:other/weight")
    np.save("fc.weight.npy", W), np.save("fc.scale.npy", 2.0)
    refused(LCE, source, "-i", "W=fc.weight.npy", saying="fc.scale")
    run(LCE, source, "-i", "W=fc.weight.npy", "--ignore", "fc.scale")
    with pytest.raises(opcli.InputError, match="W_scale"):
        opcli.run(LCE, HEAD | {"W": W, "W_scale": 0.5})


def test_a_layers_records_and_other_layers_are_harmless():
    records = "w_0@GRAD", "tmp_0", "w_0_moment1_0", "w_0_beta1_pow_acc_0", "output", "w_0.exp_avg_sq"
    model = {"fc_0.w_0": W, "fc_01.w_0": W, "block.fc_0.w_0": W} | {f"fc_0.{name}": W for name in records}
    run(LCE, save("in.npz", HEAD), "-i", f"W={save('model.h5', model)}:fc_0.w_0")


@pytest.mark.parametrize(
    ("name", "shape", "is_refused"),
    [
        ("tokenWeights", (2, 3), True),
        ("row_scale", (6, 1), True),
        ("class_weight", (5,), True),
        ("criterion.weight", (5,), True),
        ("doc_weights", (2,), True),
        ("special_tokens_mask", (2, 3), True),
        ("special_tokens_mask", (4,), False),
        ("attn_weights", (2, 3, 3), False),
        ("loss_scale", (), False),
        ("norm.weight", (5,), False),
        ("Weights@GRAD", (2, 3), False),
        ("rewards", (2, 3), False),
        ("unmasked_ids", (2, 3), False),
    ],
)
def test_a_number_for_each_row_or_class_is_judged_by_its_name_and_its_shape(name, shape, is_refused):
    source = save("in.npz", {"logits": np.ones((2, 3, 5)), "labels": np.full((2, 3), 4), name: np.ones(shape)})
    if is_refused:
        refused(SCE, source, "--no-shift", saying=f"--ignore {name}")
    else:
        assert cli("run", SCE, source, "--no-shift", "--json").json["ignored"] == [name]


@pytest.mark.filterwarnings("ignore::opcli.UnusedWarning")
def test_weights_that_come_to_fit_the_rows_are_refused_in_a_later_call_too():
    def call(rows):
        return opcli.run(SCE, {"Logits": np.ones((rows, 9)), "Label": np.full(rows, 2), "row_weights": np.ones(3)})

    assert len(call(2)["Loss"]) == 2
    with pytest.raises(opcli.InputError, match="row_weights"):
        call(3)


@pytest.mark.parametrize(
    ("operator", "tensors", "name", "changing", "neutral"),
    [
        (SCE, SCORES, "temperature", 0.5, 1),
        (SCE, SCORES, "softcap", 30, 0),
        (LCE, HEAD | {"W": W}, "final_logit_softcapping", 30, "None"),
        (LCE, HEAD | {"W": W}, "logits_scaling", 8, 1),
        (LCE, HEAD | {"W": W}, "normalize", True, False),
        ("embedding-pool", BAG, "max_norm", 1.0, "None"),
        ("embedding-pool", BAG, "mode", "sum", "mean"),
        ("embedding-pool", BAG, "mode", b"max", "train"),
    ],
)
def test_a_setting_of_another_library(operator, tensors, name, changing, neutral):
    refused(operator, save("in.h5", tensors, {name: changing}), saying=f"--ignore {name}")
    run(operator, save("in.h5", tensors, {name: neutral}))


def test_a_setting_that_means_nothing_to_the_operator_is_harmless():
    run("sequence-pool", save("in.h5", POOL, {"temperature": 0.7, "lr": 0.1}))
    run(SCE, save("in.h5", SCORES, {"max_norm": 1.0, "mode": "sum"}))


def test_a_models_other_weights_are_counted():
    model = save("model.h5", {"W": W, "counts": [1]} | {f"layers.{n}.weight": W[0] for n in range(30)})
    report = cli("run", LCE, save("in.npz", HEAD), "--with", model, "--json").json
    assert report["ignored"] == ["model.h5: counts", "model.h5: 30 other weights"]


def test_uint16_must_be_explained():
    source = save("in.npz", SCORES | {"Logits": SCORES["Logits"].astype(arithmetic_dtype("bfloat16")).view("u2")})
    refused(SCE, source, saying="--uint16")
    np.testing.assert_array_equal(run(SCE, source, "--uint16", "bfloat16")["Loss"], opcli.run(SCE, SCORES)["Loss"])
    assert run(SCE, source, "--uint16", "integer")["Loss"].dtype == "f8"
