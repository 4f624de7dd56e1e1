"""Chunked HDF5 against h5py, whole and damaged."""

import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from files import assert_reads_as
from helpers import refused, run, save
from hypothesis import given, settings
from hypothesis import strategies as st

from opcli.storage import chunks, hdf5_datasets, hdf5_index, raw

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]
FILTERS = [
    {},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {**hdf5plugin.Zstd(), "shuffle": True},
    {"compression": "lzf"},
    {**hdf5plugin.BZip2()},
    {**hdf5plugin.LZ4()},
    {**hdf5plugin.Blosc()},
]


@pytest.fixture(autouse=True)
def no_shortcut_for_small_tensors(monkeypatch):
    monkeypatch.setattr(hdf5_datasets, "SMALL", 0), monkeypatch.setattr(raw, "SMALL", 0)


@settings(max_examples=200)
@given(
    st.integers(0, 2**32).map(np.random.default_rng),
    st.lists(st.integers(1, 23), min_size=1, max_size=4),
    st.sampled_from(["<f4", ">f4", "<f8", "<f2", ">i8", "u1"]),
    st.sampled_from(FILTERS),
    st.sampled_from(["earliest", "latest"]),
)
def test_chunks_read_as_h5py_reads_them(rng, shape, dtype, filters, version):
    chunk, values = tuple(int(rng.integers(1, size + 3)) for size in shape), rng.integers(0, 99, shape).astype(dtype)
    with h5py.File("in.h5", "w", libver=version) as file:
        dataset = file.create_dataset(
            "T", shape, dtype, chunks=chunk, maxshape=[None] * len(shape), fillvalue=7, **filters
        )
        written = tuple(slice(int(rng.integers(0, size)) if rng.random() < 0.4 else 0, None) for size in shape)
        dataset[written] = values[written]
        if filters and rng.random() < 0.5:  # a chunk that was stored without its filters
            dataset.id.write_direct_chunk((0,) * len(shape), np.full(chunk, 5, dtype).tobytes(), filter_mask=0xFF)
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
@pytest.mark.parametrize("small", [0, 1 << 20])
def test_a_chunk_of_the_wrong_size_is_damage(size, small, monkeypatch):
    monkeypatch.setattr(hdf5_datasets, "SMALL", small)
    with h5py.File(save("in.h5", {"lod": [0, 8]}), "r+") as file:
        file.create_dataset("X", data=np.ones((8, 4), "f4"), chunks=(4, 4), compression="gzip").id.write_direct_chunk(
            (4, 0), zlib.compress(bytes(4 * size))
        )
    refused("sequence-pool", "in.h5", saying="damaged")


@given(st.integers(0, 2**32).map(np.random.default_rng), st.lists(st.integers(1, 30), min_size=2, max_size=4))
def test_fortran_order(rng, shape):
    np.save("in.npy", values := np.asfortranarray(rng.normal(size=shape)))
    assert_reads_as("in.npy", "in", values, rng)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(30_011, 53), (37, 40_009), (531, 47, 45)])
def test_fortran_order_in_squares(shape, dtype, rng):
    np.save("in.npy", values := np.asfortranarray(rng.integers(0, 250, shape).astype(dtype)))
    assert_reads_as("in.npy", "in", values, rng)


CODECS = {"zstd": hdf5plugin.Zstd(), "bzip2": hdf5plugin.BZip2(), "lzf": {"compression": "lzf"}}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("way", ["indexed", "small", "scaled", "virtual"])
def test_a_cut_chunk_is_refused_on_every_way_of_reading(codec, way, monkeypatch, rng):
    monkeypatch.setattr(hdf5_datasets, "SMALL", 1 << 20 if way == "small" else 0)
    values = rng.integers(0, 9, (400, 16))
    with h5py.File(save("in.h5", {"lod": [0, 400]}), "r+") as file:
        options = {"scaleoffset": 8} if way == "scaled" else {}
        name = "part" if way == "virtual" else "X"
        dataset = file.create_dataset(name, data=values, chunks=(100, 16), **CODECS[codec], **options)
        if way == "virtual":
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[:] = h5py.VirtualSource(".", name, values.shape)
            file.create_virtual_dataset("X", layout)
    assert run("sequence-pool", "in.h5", "--pooltype", "sum")["Out"].tolist() == [values.sum(0).tolist()]
    with h5py.File("in.h5", "r+") as file:
        dataset = file[name].id
        stored = dataset.read_direct_chunk((100, 0))[1]
        dataset.write_direct_chunk((100, 0), stored[: len(stored) // 2] + b"\x1f" * (codec == "lzf"))
    refused("sequence-pool", "in.h5", saying="damaged")


@pytest.mark.parametrize("filters", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_a_long_index_lies_in_a_scratch_file(filters, version, monkeypatch, rng):
    monkeypatch.setattr(hdf5_index, "MOST_HELD", 0)
    monkeypatch.setattr(hdf5_index, "BATCH", 7)
    monkeypatch.setattr(chunks, "MOST_CHUNKS", 5)
    values = rng.normal(size=(90, 7))
    values[20:70], values[88:] = 0, 0
    with h5py.File("in.h5", "w", libver=version) as file:
        dataset = file.create_dataset("T", values.shape, "f8", chunks=(2, 3), maxshape=(None, 7), **filters)
        dataset[70:88], dataset[:20] = values[70:88], values[:20]
    assert_reads_as("in.h5", "T", values, rng)


def test_pytables_truth_values():
    truth = h5py.h5t.decode(h5py.h5t.STD_B8LE.encode()[:-2] + b"\1\0")  # a bitfield of precision 1
    mask, space = np.uint8([[1, 0, 1]]), h5py.h5s.create_simple((1, 3))
    with h5py.File(save("in.h5", {"X": np.float32([[1, 9, 3]])}, {"pooltype": "MAX"}), "r+") as file:
        h5py.h5d.create(file.id, b"Mask", truth, space).write(space, space, mask, truth)
        h5py.h5a.create(file.id, b"is_test", truth, h5py.h5s.create(h5py.h5s.SCALAR)).write(np.array(1, "u1"), truth)
    assert {name: value.tolist() for name, value in run("sequence-pool", "in.h5").items()} == {"Out": [3]}
