"""Classes on another axis than the last give what the same job gives with that axis moved to the end."""

import h5py
import numpy as np
import pytest
from helpers import SCE, cli, refused, run, save
from pyarrow import parquet

import opcli
from opcli.kernels.axes import moved_from_end, moved_to_end
from opcli.kernels.launch import Threads

pytestmark = pytest.mark.usefixtures("here", "dirty_buffers")
NAMES = "Loss", "Softmax", "Logits@GRAD"


def job(rng, shape, axis, form):
    """The tensors as they are stored, and the results of the plain job in that order."""
    lead = tuple(np.delete(shape, axis))
    plain = {"Logits": rng.normal(size=(*lead, shape[axis])), "Loss@GRAD": rng.normal(size=(*lead, 1))}
    labels = rng.integers(-1, shape[axis], (*lead, 2 if form == "two labels" else 1))
    plain["Label"] = rng.random(plain["Logits"].shape) if form == "soft" else labels
    attrs = {"soft_label": form == "soft", "ignore_index": -1, "shift": len(lead) == 2}
    results = opcli.run(SCE, plain, grad=True, outputs=NAMES, **attrs)
    stored, expected = (
        {name: np.moveaxis(value, -1, axis).copy() for name, value in each.items()} for each in (plain, results)
    )
    return stored | ({"Label": labels[..., 0]} if form == "as in PyTorch" else {}), attrs | {"axis": axis}, expected


@pytest.mark.parametrize("form", ["hard", "as in PyTorch", "two labels", "soft"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 7), 0), ((3, 19, 21), 1), ((3, 5, 4), -3), ((2, 3, 5, 2, 3), 2)])
def test_arrays_and_files_at_any_block_size(rng, shape, axis, form):
    tensors, attrs, expected = job(rng, shape, axis, form)
    for memory in (None, None, 1, 5000):
        np.testing.assert_equal(opcli.run(SCE, tensors, grad=True, outputs=NAMES, memory=memory, **attrs), expected)
    for source, memory in ((save("in.npz", tensors, attrs), 3000), (save("in.h5", tensors, attrs, chunks=True), "1M")):
        flags = "--grad", "--outputs", ",".join(NAMES), "--memory", memory
        np.testing.assert_equal(run(SCE, source, *flags, to=f"out{source.suffix}"), expected)


def test_long_rows_are_read_in_windows_and_shared_by_workers(rng, monkeypatch, in_parts):
    monkeypatch.setattr("opcli.storage.moved.WINDOW", 2000)
    tensors, attrs, expected = job(rng, (2, 9, 100), 1, "hard")
    flags = "--grad", "--outputs", ",".join(NAMES), "--memory", "20K"
    np.testing.assert_equal(run(SCE, save("in.h5", tensors, attrs), *flags), expected)


def test_a_transposed_view_and_a_later_call_of_another_rank(rng):
    for shape in ((2, 5, 3), (2, 5, 3, 4), (4, 5), (4, 6, 2)):
        tensors, attrs, expected = job(rng, shape, 1, "hard")
        tensors["Logits"] = np.moveaxis(np.moveaxis(tensors["Logits"], 1, -1).copy(), -1, 1)
        np.testing.assert_equal(opcli.run(SCE, tensors, grad=True, outputs=NAMES, **attrs), expected)


def test_refusals_give_the_stored_position(rng):
    tensors, attrs, _ = job(rng, (2, 5, 3, 4), 1, "hard")
    source = save("in.h5", tensors, attrs)
    refused(SCE, source, "--axis", 4, saying="has the shape [2, 5, 3, 4]")
    refused(SCE, source, "--axis", 2, saying="with axis 2 moved to the end")
    refused(SCE, source, "--ignore", "axis", saying="--axis 1")
    with h5py.File(source, "r+") as file:
        file["Label"][1, 0, 2, 3] = 5
    refused(SCE, source, saying="Label[1, 0, 2, 3] is 5")


def test_a_table_has_a_row_for_each_position(rng):
    tensors, attrs, expected = job(rng, (2, 5, 3, 4), 1, "hard")
    cli("run", SCE, source := save("in.h5", tensors, attrs), "-o", "out.parquet")
    assert parquet.read_table("out.parquet")["Loss"].to_pylist() == expected["Loss"].ravel().tolist()
    assert "no place for Softmax" in cli("run", SCE, source, "--outputs", "Softmax", "-o", "b.parquet", status=2).err


def test_the_checks_and_the_benchmark_take_it(rng):
    tensors, attrs, expected = job(rng, (2, 5, 3, 4), 1, "hard")
    source = save("in.h5", tensors, attrs)
    cli("grad-check", SCE, source, "--gradients", save("port.h5", expected))
    expected["Logits@GRAD"][1, 4, 2, 0] += 1e-6
    assert "[1, 4, 2, 0]" in cli("grad-check", SCE, source, "--gradients", save("port.h5", expected), status=1).out
    assert cli("bench", SCE, source, "--seconds", 0, "--json").json["rows"][0]["attributes"]["axis"] == 1


def test_an_axis_moves_at_any_shape(rng):
    for _ in range(60):
        shape = tuple(int(2 ** rng.uniform(0, 8.3)) for _ in range(2))
        array = rng.random((int(rng.integers(0, 4)), *shape))
        moved = moved_to_end(Threads(2), array, 1)
        np.testing.assert_array_equal(moved, array.swapaxes(1, 2))
        np.testing.assert_array_equal(moved_from_end(Threads(2), moved, 1), array)
