"""Names, --input, --with, --ignore and attributes."""

import h5py
import numpy as np
import pytest
from helpers import HEAD, POOL, POOLED, W, cli, refused, run, save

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
        "normalize": (False, "default"),
        "is_test": (True, "more.npz"),
    }
    report = cli("run", "--pooltype", "sum", "sequence-pool", "in.h5:/a/b", "--pad-value", "nan", "--json").json
    assert [given["from"] for given in report["attributes"].values()] == ["flag", "flag", "default", "default"]
    with h5py.File(report["output"]) as file:
        assert (file.attrs["pooltype"], file.attrs["opcli_format"], file.attrs["compat"]) == ("SUM", 1, "none")


def test_an_attribute_given_twice_is_refused():
    refused("sequence-pool", save("in.h5", {**POOL, "pooltype": "MAX"}, {"pooltype": "SUM"}), saying="--pooltype")


def test_a_forward_output_supplies_the_gradients_stored_results(rng):
    save("in.h5", {"Logits": rng.random((2, 30)), "Labels": [1, 2]})
    samples = run("sample-logits", "in.h5", "--num-samples", 4, "--seed", 9, to="forward.npz")["Samples"]
    dx = run("sample-logits", "in.h5", "--with", "forward.npz", "--grad-ones")["Logits@GRAD"]
    assert dx.tolist() == [np.bincount(row, minlength=30).tolist() for row in samples]


def test_two_files_supply_one_tensor():
    a, b = (save(name, {"W": W}) for name in ("a.npz", "b.npz"))
    refused("linear-cross-entropy", save("in.npz", HEAD), "--with", a, "--with", b, saying=["a.npz", "b.npz"])


def test_a_derived_seed_follows_the_labels_and_is_recorded():
    def samples(labels, *flags):
        return run(
            "sample-logits",
            save("in.npz", {"Logits": np.zeros((2, 999)), "Labels": labels}),
            "--num-samples",
            9,
            *flags,
        )["Samples"][0, 1:].tolist()

    assert samples([1, 3]) != samples([1, 2]) == samples([1, 2], "--memory", 1)
    with h5py.File("out.h5") as file:
        seed = file.attrs["seed"]
    assert samples([1, 3], "--seed", seed) == samples([1, 2])
