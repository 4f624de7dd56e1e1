"""Outputs as Parquet and safetensors, as their own libraries read them."""

import os
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import POOL, SCE, SCORES, assert_close, cli, operators_on, refused, run, save, token_losses
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

from opcli.checks.conformance import Conformance, cases_of, directions
from opcli.storage import arrow_files, parquet_writer

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]
Z = np.random.default_rng(5).normal(size=(2, 3, 7))
Y = np.array([[3, 0, 6], [5, 1, 4]])
BATCH = {"logits": Z, "labels": Y, "shift": False}


def table(*args):
    cli("run", *args, "-o", "out.parquet")
    return pq.read_table("out.parquet").to_pydict()


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
def test_safetensors_holds_what_hdf5_does(operator):
    problem = Conformance(operator, cases_of(operator)[0], "float32").problem()
    source = save("in.h5", problem.tensors, problem.attrs)
    for grad in directions(operator):
        args = operator.name, source, *["--grad"] * grad
        cli("run", *args, "-o", "out.safetensors")
        found, expected = load_file("out.safetensors"), run(*args)
        assert found.keys() == expected.keys()
        assert_close(found, expected, slack=0)
        assert safe_open("out.safetensors", "np").metadata()["operator"] == operator.name


def test_a_row_for_each_sequence_or_else_for_each_row():
    losses = token_losses(Z, Y)
    found = table(SCE, save("in.npz", BATCH))
    assert list(found) == ["Loss", "SequenceLoss", "SequenceRows"] and found["SequenceRows"] == [3, 3]
    np.testing.assert_allclose(found["Loss"], losses)
    np.testing.assert_allclose(table(SCE, "in.npz", "--outputs", "Loss")["Loss"], losses.ravel())
    np.testing.assert_allclose(np.sum(table(SCE, "in.npz", "--grad-ones")["Logits@GRAD"], 1), np.zeros(6), atol=1e-12)
    assert table(SCE, save("in.npz", {"Logits": Z[0, :0], "Label": Y[0, :0]})) == {"Loss": []}


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), by_sequence=st.booleans(), is_packed=st.booleans())
def test_carried_columns_keep_to_their_rows_in_any_groups(seed, by_sequence, is_packed):
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(0, 5, rng.integers(9)), 5)
    tokens = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    columns = {
        "doc": [f"=é{n}" if n != 1 else None for n in range(len(tokens))],
        "token": tokens,
        "labels": [each % 2 + 2 for each in tokens],
    }
    columns |= {"logits": pa.array([[[0.0] * 4] * len(each) for each in tokens], pa.list_(pa.list_(pa.float32(), 4)))}
    if is_packed:
        columns["position_ids"] = [np.arange(len(each)) % 2 for each in tokens]
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=3)
    with pytest.MonkeyPatch.context() as patch:
        (
            patch.setattr(parquet_writer, "GROUP", int(rng.choice([1, 1500, 10**6]))),
            patch.setattr(arrow_files, "CARRIED", 2),
        )
        outputs = "Loss,SequenceRows" if by_sequence else "Loss"
        found = table(SCE, "in.parquet", "--no-shift", "--carry", "doc", "--carry", "token", "--outputs", outputs)
    owner = {token: doc for doc, each in zip(columns["doc"], tokens, strict=True) for token in each.tolist()}
    listed = found["token"] if by_sequence else [[token] for token in found["token"]]
    assert [token for each in listed for token in each] == list(owner)
    assert all(owner[token] == doc for doc, each in zip(found["doc"], listed, strict=True) for token in each)
    assert not by_sequence or found["SequenceRows"] == list(map(len, listed)) == list(map(len, found["Loss"]))


def test_as_many_documents_as_rows_are_not_taken_for_them():
    logits = pa.array([[], [[0.0, 1, 2]] * 2], pa.list_(pa.list_(pa.float32(), 3)))
    pq.write_table(pa.table({"doc": [7, 8], "logits": logits, "labels": [[], [2, 1]]}), "in.parquet")
    found = table(SCE, "in.parquet", "--no-shift", "--outputs", "Loss", "--carry", "doc", "--carry", "labels")
    assert (found["doc"], found["labels"]) == ([8, 8], [2, 1])


def test_text_and_tensors_are_carried_from_any_format():
    texts = ["naïve", "<b>"]
    with h5py.File(save("in.h5", BATCH | {"ids": [7, 8]}), "r+") as file:
        file["text"] = texts
    for source in "in.h5", save("in.npz", BATCH | {"ids": [7, 8], "text": texts}):
        args = SCE, source, "--carry", "text", "--carry", "ids", "--carry", "labels"
        found = table(*args)
        assert (found["text"], found["ids"], found["labels"]) == (texts, [7, 8], Y.tolist())
        found = table(*args, "--outputs", "Loss")
        assert (found["text"], found["labels"]) == (np.repeat(texts, 3).tolist(), Y.ravel().tolist())
    report = cli("run", *args, "--json").json
    assert (report["output"], report["ignored"]) == (f"in.{SCE}.parquet", [])


def test_a_checkpoints_list_of_texts_is_carried():
    torch = pytest.importorskip("torch")
    torch.save({"logits": torch.tensor(Z), "labels": torch.tensor(Y), "text": ["a", "b"]}, "in.pt")
    assert table(SCE, "in.pt", "--shift", "--carry", "text")["text"] == ["a", "b"]


def test_a_level_that_the_table_does_not_show_is_a_column():
    nested = {"X": POOL["X"], "X@LOD0": [0, 0, 2], "X@LOD1": POOL["X@LOD0"], "user": [40, 41]}
    found = table(
        "sequence-pool", save("in.npz", nested | {"user": [40, 41, 42], "X@LOD0": [0, 0, 2, 2]}), "--carry", "user"
    )
    assert found == {"user": [41, 41], "LoD0Sequence": [1, 1], "Out": [[2, 3], [5, 9]]}
    assert table("sequence-pool", "in.npz", "--grad-ones")["LoD1Sequence"] == [0, 0, 1]


def test_what_has_no_place_in_a_table_is_refused():
    def refusal(*args):
        said = cli("run", *args, "-o", "out.parquet", status=2).err
        assert os.listdir() == ["in.npz"]
        return said

    source = save("in.npz", SCORES | {"Loss": [1, 2, 3], "pair": [1, 2]})
    assert "--outputs Samples," in refusal("sample-logits", source, "--num-samples", 2)
    assert "it has 2 values, and the table has room for 3" in refusal(SCE, source, "--carry", "pair")
    assert "a result has that name" in refusal(SCE, source, "--carry", "Loss")
    assert "no such column" in refusal(SCE, source, "--carry", "pear")
    assert "different formats" in refusal(SCE, source, "--output-format", "npz")
    refused(SCE, source, "--carry", "Label", saying="must be .parquet")


@pytest.mark.parametrize("name", ["out.parquet", "out.safetensors"])
def test_an_earlier_output_is_known_again(name):
    carried = ["--carry", "labels"] * name.endswith("parquet")
    args = "run", SCE, save("in.npz", BATCH), "-o", name, "--resume", "--json"
    assert [cli(*args, *carried).json["status"] for _ in range(2)] == ["done", "up to date"]
    assert cli(*args).json["status"] == ("done" if carried else "up to date")
    assert cli("run", SCE, "in.npz", name, "--no-output", "--json").lines[-1]["total"]["skipped"] == 1
    data = Path(name).read_bytes()
    Path(name).write_bytes(data.replace(np.float64(first_loss(name)).tobytes(), bytes(8)))
    assert cli(*args, "--force").json["status"] == "done"


def first_loss(name):
    return (pq.read_table(name)["Loss"].to_pylist() if name.endswith("parquet") else load_file(name)["Loss"][..., 0])[
        0
    ][0]


def test_a_table_that_has_gained_a_column_is_kept():
    table(SCE, save("in.npz", BATCH))
    written = pq.read_table("out.parquet")
    pq.write_table(written.append_column("notes", [["a", "b"]]), "out.parquet")
    assert "notes was added" in cli("run", SCE, "in.npz", "-o", "out.parquet", status=2).err


def test_a_table_that_fails_late_leaves_nothing(monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pq.ParquetWriter, "write_table", full)
    assert "No space left" in cli("run", SCE, save("in.npz", BATCH), "-o", "out.parquet", status=2).err
    assert os.listdir() == ["in.npz"]
