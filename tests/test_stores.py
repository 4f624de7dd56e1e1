"""Chunked HDF5 against h5py, and the stores that hold models and columns."""

import json
import os
import pickle
import struct
import zlib
from itertools import pairwise
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from files import paddle_variable
from helpers import POOLED, cli, refused, run, save
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import opcli
from opcli.storage import hdf5_datasets, raw
from opcli.storage.files import Files
from opcli.storage.source import Access

pytestmark = pytest.mark.usefixtures("here")
FILTERS = [
    {},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {**hdf5plugin.Zstd(), "shuffle": True},
    {**hdf5plugin.LZ4()},
    {**hdf5plugin.Blosc()},
]


@pytest.fixture(autouse=True)
def no_shortcut_for_small_tensors(monkeypatch):
    monkeypatch.setattr(hdf5_datasets, "SMALL", 0), monkeypatch.setattr(raw, "SMALL", 0)


def assert_reads_as(path, name, expected, rng):
    with Files() as files:
        source, access = files.file(Path(path)).tensor(name), Access(int(rng.integers(1, 4)))
        np.testing.assert_array_equal(source.whole(), expected)
        for axes in range(1, expected.ndim + 1):
            flat, merged = expected.reshape(-1, *expected.shape[axes:]), source.merged(axes)
            cuts = np.unique(rng.integers(0, len(flat) + 1, 6)).tolist()
            for start, stop in (*pairwise(cuts), (0, cuts[0])):
                np.testing.assert_array_equal(merged.read(start, stop, access), flat[start:stop])
        rows = np.unique(rng.integers(0, len(expected), 5))
        np.testing.assert_array_equal(source.take(rows, access), expected[rows])


@settings(max_examples=200)
@given(
    st.integers(0, 2**32).map(np.random.default_rng),
    st.lists(st.integers(1, 23), min_size=1, max_size=4),
    st.sampled_from(["<f4", ">f4", "<f8", "<f2", ">i8", "u1"]),
    st.sampled_from(FILTERS),
    st.sampled_from(["earliest", "latest"]),
)
def test_chunks_read_as_h5py_reads_them(rng, shape, dtype, filters, version):
    chunks, values = tuple(int(rng.integers(1, size + 3)) for size in shape), rng.integers(0, 99, shape).astype(dtype)
    with h5py.File("in.h5", "w", libver=version) as file:
        dataset = file.create_dataset(
            "T", shape, dtype, chunks=chunks, maxshape=[None] * len(shape), fillvalue=7, **filters
        )
        written = tuple(slice(int(rng.integers(0, size)) if rng.random() < 0.4 else 0, None) for size in shape)
        dataset[written] = values[written]
        if filters and rng.random() < 0.5:  # a chunk that was stored without its filters
            dataset.id.write_direct_chunk((0,) * len(shape), np.full(chunks, 5, dtype).tobytes(), filter_mask=0xFF)
    with h5py.File("in.h5") as file:
        expected = file["T"][()]
    assert_reads_as("in.h5", "T", expected, rng)


def test_filters_in_an_unusual_order(rng):
    properties, values = h5py.h5p.create(h5py.h5p.DATASET_CREATE), rng.normal(size=(50, 9)).astype("f4")
    properties.set_chunk((7, 4)), properties.set_fletcher32(), properties.set_deflate(3), properties.set_shuffle()
    with h5py.File("in.h5", "w") as file:
        h5py.Dataset(h5py.h5d.create(file.id, b"T", h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple((50, 9)), properties))[
            ...
        ] = values
    assert_reads_as("in.h5", "T", values, rng)


@pytest.mark.parametrize("size", [15, 17])
def test_a_chunk_of_the_wrong_size_is_damage(size):
    with h5py.File(save("in.h5", {"lod": [0, 8]}), "r+") as file:
        file.create_dataset("X", data=np.ones((8, 4), "f4"), chunks=(4, 4), compression="gzip").id.write_direct_chunk(
            (4, 0), zlib.compress(bytes(4 * size))
        )
    refused("sequence-pool", "in.h5", saying="damaged")


@given(st.integers(0, 2**32).map(np.random.default_rng), st.lists(st.integers(1, 30), min_size=2, max_size=4))
def test_fortran_order(rng, shape):
    np.save("in.npy", values := np.asfortranarray(rng.normal(size=shape)))
    assert_reads_as("in.npy", "in", values, rng)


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


def test_a_pickle_is_never_unpickled():
    Path("model.pdparams").write_bytes(pickle.dumps({"W": np.ones(2)}))
    refused("sequence-pool", "model.pdparams", saying="paddle.load")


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


def write_table(name, columns):
    table = pa.table(columns)
    if name.endswith(".parquet"):
        pq.write_table(table, name, row_group_size=2)
    elif name.endswith(".feather"):
        pyarrow.feather.write_feather(table, name, compression="zstd", chunksize=2)
    else:
        with pa.ipc.new_stream(name, table.schema) as writer:
            writer.write_table(table, 2)
    return name


@pytest.mark.parametrize("name", ["in.parquet", "in.feather", "in.arrows"])
@pytest.mark.parametrize("memory", [1, "1M"])
class TestColumns:
    def test_lists_are_lod(self, name, memory):
        rows = pa.array([[[9.0, 9]], [[1, 2], [3, 4]], None, [], [[5, 9]]]).slice(1)
        source = write_table(name, {"X": rows, "text": ["a", None, "c", "d"]})
        assert run("sequence-pool", source, "--memory", memory)["Out"].tolist() == [[2, 3], [0, 0], [0, 0], [5, 9]]

    def test_nested_lists_are_levels(self, name, memory):
        results = run(
            "sequence-pool",
            write_table(name, {"X": [[[1.0, 2], [3]], [], [[4, 5, 6]]]}),
            "--pooltype",
            "sum",
            "--memory",
            memory,
        )
        assert (results["Out"].tolist(), results["Out@LOD0"].tolist()) == ([3, 3, 15], [0, 2, 2, 3])

    def test_lists_of_one_length_are_an_axis_unless_they_must_be_the_lod(self, name, memory):
        source = write_table(name, {"X": [[0.25, 0.75], [0.5, 0.5], [1.0, 0]], "Label": [1, 0, 0]})
        np.testing.assert_allclose(run("cross-entropy", source, "--memory", memory)["Y"][:, 0], -np.log([0.75, 0.5, 1]))
        assert run("sequence-pool", source, "--pooltype", "max", "--memory", memory)["Out"].tolist() == [0.75, 0.5, 1]

    def test_a_null_value_is_refused(self, name, memory):
        refused(
            "sequence-pool", write_table(name, {"X": [[1.0], [2, 3], [4, None]]}), "--memory", memory, saying="null"
        )
