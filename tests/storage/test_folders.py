"""Folders: of one-tensor files, of a model, and of a table's shards."""

import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
from files import paddle_variable, write_table
from helpers import POOLED, cli, refused, run, save
from safetensors.numpy import save_file

import opcli

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]


def test_a_folder_of_paddle_variables():
    os.mkdir("dump")
    Path("dump/fc_0.tmp_1").write_bytes(paddle_variable(np.float32([[1, 2], [3, 4], [5, 9]]), [[0, 2, 3]]))
    Path("dump/__model__").write_bytes(b"\x0a\x99 a program, which is no variable")
    assert run("sequence-pool", "dump", "-i", "X=fc_0.tmp_1")["Out"].tolist() == POOLED
    assert [tensor["name"] for tensor in cli("inspect", "dump", "--json").json["groups"][0]["tensors"]] == [
        "fc_0.tmp_1"
    ]


def test_selected_rows_and_variables_saved_together():
    dense = paddle_variable(np.float32([[1], [2], [4]]))
    Path("W@GRAD").write_bytes(struct.pack("<IQ3qq", 0, 3, 3, 1, 3, 5) + dense[12:])
    cli("compare", "W@GRAD", save("e.npz", {"W@GRAD": np.float32([[0], [2], [0], [5], [0]])}))
    refused("sequence-pool", "W@GRAD", saying="row-sparse")
    Path("both").write_bytes(dense + paddle_variable(np.int64([0, 3])))
    assert run("sequence-pool", "both", "-i", "X=0", "-i", "lod=1", "--pooltype", "sum")["Out"].tolist() == [[7]]


def test_a_sharded_model_opens_only_the_shard_in_use(rng):
    (
        os.mkdir("model"),
        save_file({"lm_head.weight": (w := rng.normal(size=(50, 4)).astype("f2"))}, "model/b.safetensors"),
    )
    Path("model/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"lm_head.weight": "b.safetensors", "wte.weight": "a.safetensors"}})
    )
    tensors = {"X": rng.normal(size=(5, 4)).astype("f4"), "Label": np.arange(5)}
    args = "linear-cross-entropy", save("in.npz", tensors), "--memory", 200, "-i"
    for flags in ({}, {"grad_ones": True}):
        expected = opcli.run("linear-cross-entropy", tensors | {"W": w}, **flags)
        for name, value in run(*args, "W=model:lm_head.weight", *["--grad-ones"] * bool(flags)).items():
            np.testing.assert_allclose(value, expected[name], 1e-5, 1e-6)
    refused(*args, "W=model:wte.weight", saying=["a.safetensors", "missing"])


def shards(names, tables):
    for name, columns in zip(names, tables, strict=True):
        os.makedirs(os.path.dirname(f"set/{name}"), exist_ok=True)
        write_table(f"set/{name}", columns)
    return "set"


PARTS = [{"X": [[1.0, 3], [5]]}, {"X": pa.array([], pa.list_(pa.null()))}, {"X": [[6, 8]]}]
LAYOUTS = {
    "datasets": [f"data-0000{number}-of-00003.arrow" for number in range(3)],
    "Dask": ["part.2.parquet", "part.9.parquet", "part.10.parquet"],
    "partitions": ["day=9/a.parquet", "day=9/b.parquet", "day=10/a.parquet"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_are_one_table(layout):
    shards(LAYOUTS[layout], PARTS)
    Path("set/_SUCCESS").touch()
    Path("set/dataset_info.json").write_text("{}")
    shutil.copy(f"set/{LAYOUTS[layout][0]}", "set/_metadata")
    assert run("sequence-pool", "set", "--memory", 1)["Out"].tolist() == [2, 5, 7]
    assert [tensor["name"] for tensor in cli("inspect", "set", "--json").json["groups"][0]["tensors"]] == ["X"]


def test_a_saved_dataset_is_the_files_that_its_state_lists():
    shards(["b.arrow", "cache-0f.arrow", "a.arrow"], [PARTS[0], PARTS[0], PARTS[2]])
    Path("set/state.json").write_text(json.dumps({"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}))
    assert run("sequence-pool", "set")["Out"].tolist() == [2, 5, 7]


@pytest.mark.parametrize(
    "names, second, saying",
    [
        (LAYOUTS["datasets"][:2], PARTS[0], "only 2 of the 3 shards"),
        (["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"], PARTS[0], "two tables"),
        (["a.parquet", "b.parquet"], {"X": [1.0]}, "Save both alike"),
        (["a.parquet", "b.parquet"], {"X": [[1.0]], "Mask": [[0]]}, "a.parquet has no column Mask"),
        (["a.parquet", "_delta_log/0.parquet"], PARTS[0], "Delta"),
    ],
)
def test_shards_that_are_not_one_table(names, second, saying):
    refused("sequence-pool", shards(names, [PARTS[0], second]), saying=saying)


def test_an_empty_shard_is_not_passed_over():
    Path(shards(["a.parquet"], PARTS[:1]), "b.parquet").touch()
    refused("sequence-pool", "set", saying=["b.parquet", "damaged"])


def test_no_shard_is_replaced_by_the_output():
    shards(["a.parquet"], PARTS[:1])
    os.symlink("set/a.parquet", "out.h5")
    assert "is read by this run" in cli("run", "sequence-pool", "set", "-o", "out.h5", "--force", status=2).err


W = np.float32([[1, 2], [3, 4]])


def save_model(name, tensors):
    os.makedirs("model", exist_ok=True)
    if name.endswith(".index.json"):
        shard = name.removesuffix(".index.json").replace("model.", "model-00001-of-00001.")
        Path("model", name).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
        name = shard
    if name.endswith(".bin"):
        Path("model", name).write_bytes(pickle.dumps(tensors))
    else:
        save_file(tensors, f"model/{name}")


def lookup(name):
    return "embedding-pool", save("in.npz", {"Ids": [1], "lod": [0, 1]}), "-i", f"W=model:{name}"


@pytest.mark.parametrize("other", ["model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"])
def test_two_versions_of_a_model(other):
    save_model(other, {"same": W, "changed": -W, "dropped": W})
    assert run(*lookup("changed"))["Out"].tolist() == [[-3, -4]]
    save_model("model.safetensors", {"same": W, "changed": W})
    assert run(*lookup("same"))["Out"].tolist() == [[3, 4]]
    for name in ("changed", "dropped"):
        refused(*lookup(name), saying=[other, "model/model.safetensors", "stale"])


HIDING_PLACES = {
    "data-00000-of-00001.arrow": write_table,
    "train/part-0.parquet": write_table,
    "step_1.h5": save,
    "below/step_1.npz": save,
    "extra.safetensors": lambda name, tensors: save_file(tensors, name),
    "optimizer.pdopt": lambda name, tensors: Path(name).write_bytes(pickle.dumps({"state": tensors})),
    "below/score.npy": lambda name, tensors: np.save(name, tensors["score"]),
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_check_finite_passes_over_no_file(name):
    save_model("model.safetensors.index.json", {"score": W})
    Path("model/notes.txt").write_text("no tensor")
    os.makedirs(os.path.dirname(f"model/{name}"), exist_ok=True)
    for value, status in ((1, 0), (np.nan, 1)):
        HIDING_PLACES[name](f"model/{name}", {"score": np.array([0.0, value])})
        ran = cli("inspect", "model", "--check-finite", status=status)
    assert "score[1] is nan" in ran.out


def test_check_finite_does_not_vouch_for_a_file_that_it_cannot_read():
    save_model("model.safetensors", {"w": W})
    Path("model/old.pkl").write_bytes(pickle.dumps(Path("x")))
    assert "old.pkl" in cli("inspect", "model", "--check-finite", status=2).err
