"""Names, --input, --with, --ignore and attributes; and what the command line prints."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from helpers import POOL, POOLED, cli, environment, load, refused, run, save

from opcli import ops

pytestmark = pytest.mark.usefixtures("here")
X, LOD = POOL.values()
BATCH, MODEL = {"X": [[0.0]], "Label": [0], "num_classes": 2}, {"W": [[1.0]], "Bias": [3.0]}
WITH_BIAS, WITHOUT = pytest.approx(np.log1p(np.exp(3))), pytest.approx(np.log(2))


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        ({"x": X, "x_lod": LOD}, ""),
        ({"X": X, "OFFSETS": LOD[None]}, ""),
        ({"X": X, "x_lod0": LOD[:, None].astype("u1")}, ""),
        ({"X": X, "X_lengths": [2.0, 1.0]}, ""),
        ({**POOL, "x": 0 * X, "lengths": [3], "lod": [0, 3]}, ""),
        ({"a": X, "b": LOD}, "-i x=a --input lod=b"),
        ({"a": X, "b": [2, 1]}, "-i X=a -i lengths=b"),
        ({"a": X, "a@LOD0": LOD, "X": 0 * X, "X@LOD0": [0, 3]}, "-i X=a"),
        ({"a": X, "offsets": LOD}, "-i X=a"),
        ({"X": X, "lod": LOD, "offsets": [0, 3]}, "--ignore offsets"),
        ({"X": X, "lod": LOD, "lengths": [3]}, "-i X@LOD0=lod"),
    ],
)
def test_names(tensors, flags, suffix):
    assert run("sequence_pool", save("in" + suffix, tensors), *flags.split())["Out"].tolist() == POOLED


@pytest.mark.parametrize(
    ("tensors", "flags", "saying"),
    [
        ({"X": X, "lod": LOD, "lengths": [3]}, "", ["lengths and lod", "--input X@LOD0="]),
        ({"x": X, "_X": X, "lod": LOD}, "", "each answer to X"),
        ({"feats": X, "step/X": X}, "", ["There is: feats", "groups", "step", "--input X="]),
        (POOL, "-i Y=X", "sequence-pool reads X, X@LOD0"),
        (POOL, "-i X", "NAME=SOURCE"),
        (POOL, "-i X=nope", "no such dataset in in.h5, which holds: X, X@LOD0"),
        (POOL, "-i X=X -i x=X", "twice"),
        (POOL, "--ignore Bais", "no such tensor"),
        (POOL, "--ignore lod", "needs X@LOD0"),
        (POOL, "--with nope.h5", "nope.h5: there is no such file"),
        ({**POOL, "pooltype": [1, 2]}, "", "must be one value"),
        ({**POOL, "opcli_format": 2}, "", "Upgrade"),
    ],
)
def test_names_that_are_refused(tensors, flags, saying):
    refused("sequence-pool", save("in.h5", tensors), *flags.split(), saying=saying)


def test_label_and_labels_stand_for_each_other():
    assert run("cross-entropy", save("in.h5", {"x": [[1.0]], "labels": [0], "y_grad": [2]}), "--grad")["X@GRAD"] == -2


def test_a_bias_is_never_left_behind():
    save("in.npz", BATCH), save("model.h5", MODEL), save("torch.h5", {"fc.weight": [[1.0]], "fc.bias": [3.0]})
    refused("hsigmoid", "in.npz", "-i", "W=model.h5:W", saying=["Bias", "--ignore Bias"])
    refused("hsigmoid", "in.npz", "-i", "W=torch.h5:fc.weight", saying="fc.bias")
    refused("hsigmoid", "in.npz", "--epmap", "model.h5", saying="Bias")
    assert run("hsigmoid", "in.npz", "-i", "W=model.h5", "-i", "Bias=model.h5:/Bias")["Out"] == WITH_BIAS
    assert run("hsigmoid", "in.npz", "-i", "W=model.h5:W", "--ignore", "bias")["Out"] == WITHOUT
    assert run("hsigmoid", "in.npz", "--with", "model.h5")["Out"] == WITH_BIAS
    assert run("hsigmoid", "in.npz", "--with", "model.h5", "--ignore", "bias")["Out"] == WITHOUT


def test_the_input_beats_with():
    assert run("hsigmoid", save("in.h5", BATCH | {"Bias": [0]}), "--with", save("m.npz", MODEL))["Out"] == WITHOUT


def test_one_tensor_files():
    np.save("a:b.npy", X), np.save("lod.npy", LOD)
    assert run("sequence-pool", "-i", "X=a:b.npy", "-i", "X@LOD0=lod.npy")["Out"].tolist() == POOLED
    assert run("sequence-pool", "a:b.npy", "--with", "lod.npy")["Out"].tolist() == POOLED
    assert "--output" in cli("run", "sequence-pool", "-i", "X=a:b.npy", status=2).err


def test_where_each_attribute_comes_from():
    with h5py.File(save("in.h5", {f"a/b/{name}": value for name, value in POOL.items()}), "r+") as file:
        file.attrs.update(pooltype="max", PadValue=np.float32([3]), operator="shard-index", compat="paddle")
        file["a"].attrs["pooltype"] = np.bytes_("Mean ")
    save("more.npz", {}, {"pad_value": 9, "is_test": b"true"})
    report = cli("run", "sequence-pool", "in.h5:/a/b", "--with", "more.npz", "--json").json
    assert report["output"] == "in.a.b.sequence-pool.h5" and report["compat"] is None
    assert {name: (*given.values(),) for name, given in report["attributes"].items()} == {
        "pooltype": ("AVERAGE", "in.h5:/a"),
        "pad_value": (3, "in.h5"),
        "is_test": (True, "more.npz"),
    }
    report = cli("run", "--pooltype", "sum", "sequence-pool", "in.h5:/a/b", "--pad-value", "nan", "--json").json
    assert [given["from"] for given in report["attributes"].values()] == ["flag", "flag", "default"]
    with h5py.File(report["output"]) as file:
        assert (file.attrs["pooltype"], file.attrs["opcli_format"], file.attrs["compat"]) == ("SUM", 1, "none")


def test_an_attribute_given_twice_is_refused():
    refused("sequence-pool", save("in.h5", {**POOL, "pooltype": "MAX"}, {"pooltype": "SUM"}), saying="--pooltype")


def test_a_forward_output_supplies_the_gradients_stored_results(rng):
    save("in.h5", {"Logits": rng.random((2, 30)), "Labels": [1, 2]})
    samples = run("sample-logits", "in.h5", "--num-samples", 4, "--seed", 9, to="forward.npz")["Samples"]
    dx = run("sample-logits", "in.h5", "--with", "forward.npz", "--grad-ones")["Logits@GRAD"]
    assert dx.tolist() == [np.bincount(row, minlength=30).tolist() for row in samples]


def test_the_report_keeps_names_as_text():
    source = save("[red]:smile:.npz", {**POOL, "[/bold]\x1b[2J": [1]})
    out = cli("run", "sequence-pool", source, columns=80).out
    assert "[red]:smile:.npz" in out and "ignored: [/bold]\\x1b[2J" in out and "\x1b" not in out
    assert all(word in out for word in ("read", "compile", "kernel", "write", "GB/s", "pooltype", "default"))
    assert max(map(len, out.splitlines())) <= 80
    assert cli("run", "sequence-pool", source, "--quiet").out == ""
    assert load("[red]:smile:.sequence-pool.npz")["Out"].tolist() == POOLED


def test_the_phases_add_up_to_no_more_than_the_total():
    *phases, total = cli("run", "sequence-pool", save("in.h5", POOL), "--json").json["seconds"].values()
    assert len(phases) == 4 and 0 < sum(phases) <= total


@pytest.mark.parametrize("operator", ops.operators(), ids=lambda operator: operator.name)
def test_help_and_ops_follow_from_the_declaration(operator):
    helped, shown = cli("run", operator.name, "--help").out, cli("ops", operator.name).out
    for word in (*(a.flag for a in operator.attributes), *(t.name for t in (*operator.inputs, *operator.outputs))):
        assert word in helped and word in shown
    assert operator.name in cli("ops").out and cli("ops", operator.name, "--json").json["formula"] == operator.formula


@pytest.mark.parametrize("words", ["", "run", "run hsigmoid", "bench hsigmoid", "grad-check sample-logits"])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "opcli", *words.split(), "--help"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not {"numba", "h5py"} & imported
