"""A model's own result from its folder, or a refusal. The recorded losses are those of transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import HEAD, LCE, ROOT, SAMPLES, SCE, W, cli, load, refused, run, save, token_losses
from safetensors.numpy import load_file, save_file

import opcli
from opcli.models import forms
from opcli.ops.foreign import LOGIT_SETTINGS

pytestmark = pytest.mark.usefixtures("here")
MODELS = ROOT / "tests" / "recorded" / "models"
LINEAR = sorted(path.name for path in MODELS.iterdir() if path.name != "dense-layer")


def copy(form, **settings):
    """The model as the folder `model`, with these settings changed, or left out if they are None."""
    shutil.copytree(MODELS / form, "model", ignore=shutil.ignore_patterns("dump.npz"), dirs_exist_ok=True)
    config = json.loads(Path("model/config.json").read_text()) | settings
    Path("model/config.json").write_text(
        json.dumps({k: v for k, v in config.items() if settings.get(k, 0) is not None})
    )
    return MODELS / form / "dump.npz"


def assert_right(results, dump):
    np.testing.assert_allclose(results["Loss"][..., 0], np.load(dump)["expected"], 1e-4, 1e-5)


@pytest.mark.parametrize("form", LINEAR)
def test_each_form_of_head(form):
    dump = copy(form)
    for memory in ("128M", "4K"):
        assert_right(run(LCE, dump, "--model", "model", "--memory", memory), dump)
    tensors = {name: value for name, value in np.load(dump).items() if name != "expected"}
    with pytest.warns(opcli.UnusedWarning, match="input_ids"):
        assert_right(opcli.run(LCE, tensors, model=Path("model")), dump)


@pytest.mark.parametrize("form", LINEAR)
def test_the_same_knowledge_serves_a_w_that_is_bound_by_name(form):
    dump = copy(form)
    report = cli("run", LCE, dump, "--model", "model", "--no-output", "--json").json
    name = report["inputs"]["W"]["source"].rpartition(": ")[2]
    shift = "--shift" if report["attributes"]["shift"]["value"] else "--no-shift"
    np.save("model/head.npy", load_file("model/model.safetensors")[name])
    for source in (f"model:{name}", f"model/model.safetensors:{name}", "model/head.npy"):
        assert_right(run(LCE, dump, "-i", f"W={source}", shift), dump)


def test_the_report_says_what_the_model_gave_and_a_flag_beats_it():
    args = "run", LCE, copy("cap"), "--model", "model", "--no-output", "--json"
    given = cli(*args).json["attributes"]
    assert (given["softcap"], given["shift"]) == (
        {"value": 4, "from": "model/config.json"},
        {"value": True, "from": "model"},
    )
    assert cli(*args, "--softcap", 9).json["attributes"]["softcap"] == {"value": 9, "from": "flag"}
    assert cli(*args, "--ignore", "final_logit_softcapping").json["attributes"]["softcap"]["value"] == 0


def test_settings_that_a_config_leaves_out_have_the_librarys_defaults():
    assert_right(run(LCE, dump := copy("scale", logit_scale=None, tie_word_embeddings=None), "--model", "model"), dump)
    dump = copy("seq2seq-unscaled", scale_decoder_outputs=None, tie_word_embeddings=False, architectures=None)
    assert_right(run(LCE, dump, "--model", "model"), dump)
    config = {"model_type": "paligemma", "text_config": {"model_type": "gemma2"}}
    assert forms.form_of(config).softcap(config) == 30


def test_a_base_models_names_and_input_ids_as_labels():
    dump = copy("tied")
    save_file({"wte.weight": load_file("model/model.safetensors")["transformer.wte.weight"]}, "model/model.safetensors")
    source = save("in.npz", {name: value for name, value in np.load(dump).items() if name != "labels"})
    assert_right(run(LCE, source, "--model", "model"), dump)


def test_labels_that_are_not_the_input_ids_still_need_shift():
    tensors = dict(np.load(copy("untied")))
    refused(
        LCE, save("in.npz", tensors | {"labels": np.roll(tensors["labels"], -1)}), "--model", "model", saying="--shift"
    )


def test_logits_take_their_shift_from_the_model():
    dump = np.load(copy("untied"))
    logits = dump["last_hidden_state"] @ load_file("model/model.safetensors")["lm_head.weight"].T
    source = save(
        "in.npz", {"logits": logits, "input_ids": dump["input_ids"], "attention_mask": dump["attention_mask"]}
    )
    assert_right(run(SCE, source, "--model", "model"), MODELS / "untied" / "dump.npz")


def test_the_way_out_of_a_dense_layer_gives_the_right_loss():
    dump = copy("dense-layer")
    said = refused(LCE, dump, "--model", "model", saying=["further layers", "register_forward_pre_hook"])
    flags = said.rpartition("give ")[2].split()
    assert_right(run(LCE, dump, "-i", "X=head_input", *flags, "--no-shift"), dump)
    refused(LCE, dump, *flags[:-2], "--no-shift", saying="further layers")


@pytest.mark.parametrize(
    ("form", "settings", "saying"),
    [
        ("untied", {"model_type": "a-new-model"}, ["a-new-model", "--ignore config.json"]),
        ("untied", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("untied", {"vocab_size": 100}, "vocab_size"),
        ("untied", {"model_type": None}, "no config.json with a model_type"),
        ("untied", {"model_type": "mobilebert", "architectures": None}, "softmax-cross-entropy"),
        ("cap", {"tie_word_embeddings": False}, "not tied"),
        ("cap", {"final_logit_softcapping": -1}, "final_logit_softcapping"),
    ],
)
def test_what_is_not_known_is_refused(form, settings, saying):
    refused(LCE, copy(form, **settings), "--model", "model", saying=saying)


def test_an_embedding_is_the_head_only_if_it_is_tied():
    args = LCE, copy("untied"), "-i", "W=model:model.embed_tokens.weight", "--shift"
    refused(*args, saying="which is lm_head.weight")
    tensors = load_file("model/model.safetensors")
    save_file(tensors | {"model.embed_tokens.weight": tensors["lm_head.weight"].copy()}, "model/model.safetensors")
    assert_right(run(*args), args[1])


def test_an_adapter_on_a_tied_head_is_refused():
    dump = copy("tied")
    save_file({"base_model.model.lm_head.lora_B.weight": np.ones((101, 2))}, "model/adapter_model.safetensors")
    refused(LCE, dump, "--model", "model", saying="lora_B")


def test_an_operator_that_cannot_compute_the_head_refuses_it():
    sampled = "sampled-softmax-loss", "--num-samples", 5, "--model", "model"
    refused(*sampled, copy("cap"), saying="--ignore final_logit_softcapping")
    assert run(*sampled, copy("bias"))["Loss"].shape == (2, 7, 1)
    tree = "hsigmoid", MODELS / "bias" / "dump.npz", "-i", "W=model:lm_head.weight", "--num-classes", 101, "--shift"
    refused(*tree, saying="--ignore config.json")
    refused("shard-index", MODELS / "bias" / "dump.npz", "--model", "model", saying="takes nothing from a model")


def test_a_config_of_no_model_type_counts_only_if_it_scales_or_caps():
    args = LCE, save("in.npz", HEAD | {"W": W})
    Path("config.json").write_text(json.dumps({"lr": 0.1, "logit_scale": 1.0, "final_logit_softcapping": None}))
    np.testing.assert_allclose(run(*args)["Loss"][:, 0], token_losses(HEAD["X"] @ W.T, HEAD["Label"]), 1e-5)
    Path("config.json").write_text(json.dumps({"text_config": {"final_logit_softcapping": 30.0}}))
    refused(*args, saying=["--softcap", "--ignore final_logit_softcapping"])
    assert (run(*args, "--softcap", 30)["Loss"] != run(*args, "--ignore", "final_logit_softcapping")["Loss"]).all()


def test_a_changed_config_is_not_up_to_date():
    args = "run", LCE, copy("cap"), "--model", "model", "-o", "out.h5", "--resume", "--json"
    assert [cli(*args).json["status"] for _ in range(2)] == ["done", "up to date"]
    copy("cap", final_logit_softcapping=5.0)
    assert cli(*args).json["status"] == "done"


def test_every_plain_scale_and_cap_of_the_table_is_known_by_its_name():
    for entry in forms.table()["forms"]:
        form = forms.Form(**entry["form"])
        for path in (*form.cap, *(form.scale if form.scale_rule in ("times", "over") else ())):
            assert path.rpartition(".")[2] in LOGIT_SETTINGS


def sentence_model(pooling, *after):
    Path("model/1_Pooling").mkdir(parents=True, exist_ok=True)
    Path("model/1_Pooling/config.json").write_text(json.dumps(pooling))
    modules = {"": "Transformer", "1_Pooling": "Pooling"} | {f"2_{kind}": kind for kind in after}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()]
    Path("model/modules.json").write_text(json.dumps(listed))
    return "sequence-pool", SAMPLES / "minilm-padded.npz", "--model", "model"


@pytest.mark.parametrize(
    ("pooling", "pooltype"),
    [
        ({}, "AVERAGE"),
        ({"pooling_mode": "lasttoken"}, "LAST"),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, "FIRST"),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_mean_sqrt_len_tokens": True}, "SQRT"),
    ],
)
def test_pooling_as_the_folder_says(pooling, pooltype):
    plain = run("sequence-pool", SAMPLES / "minilm-padded.npz", "--pooltype", pooltype)["Out"]
    np.testing.assert_array_equal(run(*sentence_model(pooling))["Out"], plain)
    run(*sentence_model(pooling, "Normalize"))
    np.testing.assert_allclose(load("out.h5")["Out"], plain / np.linalg.norm(plain, axis=1, keepdims=True), 1e-5)


def test_pooling_that_opcli_does_not_compute_is_refused():
    refused(*sentence_model({}, "Dense"), saying="Dense")
    refused(*sentence_model({"pooling_mode": "weightedmean"}), saying="weightedmean")
    refused(*sentence_model({"pooling_mode_max_tokens": True}), saying='["mean", "max"]')
    refused(*(args := sentence_model({"include_prompt": False})), saying="include_prompt")
    Path("model/modules.json").unlink()
    refused(*args, saying="no modules.json")
