"""The same result from a file, however it was saved."""

import zipfile
from pathlib import Path

import h5py
import hdf5plugin
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from files import matlab, paddle_variable, virtual
from helpers import POOL, POOLED, assert_close, cli, load, run, save

import opcli
from opcli.host import widened
from opcli.storage import hdf5_filters, npz

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]
_rng = np.random.default_rng(1)
X = _rng.integers(-99, 99, (9001, 5, 7)).astype("f4")  # 1.3 MB: mapped, streamed, and exact in any type
LOD = np.unique([0, *_rng.integers(0, 3000, 300), 9001])
CLEAN = {"X": X, "X@LOD0": LOD}


def hdf5(name="in.h5", x=X, file=None, **options):
    with h5py.File(name, "w", **file or {}) as made:
        made["odd"] = np.zeros(3, "u1")  # so that X is not aligned
        made.create_dataset("X", data=x, **options).attrs["lod"] = LOD
    return name


def numpy_zip(saver, x=X):
    saver("in.npz", X=x, offsets=LOD, notes=np.array([{}, None]), words=["a"])
    return "in.npz"


def zip64():
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("README", "text")
        for name, value in CLEAN.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, value, version=(2, 0))
    return "in.npz"


def linked():
    Path("sub").mkdir()
    save("sub/data.h5", {"g/values": X})
    with h5py.File("sub/in.h5", "w") as file:
        file["far"], file["X"] = h5py.ExternalLink("data.h5", "/g"), h5py.SoftLink("/far/values")
        file["lod"], file["dangling"], file["text"] = LOD, h5py.SoftLink("/nowhere"), "words"
        file["table"], file["type"], file["void"] = np.zeros(2, "i4,f4"), np.dtype("f4"), h5py.Empty("f4")
    return "sub/in.h5"


def safe(dtype):
    safetensors.numpy.save_file({"X": X.astype(dtype), "X@LOD0": LOD}, "in.safetensors", {"format": "pt"})
    return "in.safetensors"


def loose(x):
    np.save("x.npy", x), np.save("lod.npy", LOD)
    return "x.npy --with lod.npy"


FORMS = {
    "unaligned": hdf5,
    "big-endian": lambda: hdf5(x=X.astype(">f4")),
    "float16": lambda: hdf5(x=X.astype("f2")),
    "user block": lambda: hdf5(file={"userblock_size": 2048}),
    "newest format": lambda: hdf5(file={"libver": "latest"}, chunks=(100, 5, 7), maxshape=(None, 5, 7)),
    "no extension": lambda: hdf5("dump"),
    "gzip": lambda: hdf5(compression="gzip", chunks=(700, 2, 4)),
    "gzip, shuffle, big-endian": lambda: hdf5(x=X.astype(">f4"), compression="gzip", shuffle=True, chunks=(999, 5, 3)),
    "gzip by column": lambda: hdf5(compression="gzip", chunks=(9001, 1, 1)),
    "checksum": lambda: hdf5(compression="gzip", fletcher32=True),
    "lzf": lambda: hdf5(compression="lzf"),
    "blosc": lambda: hdf5(**hdf5plugin.Blosc()),
    "external storage": lambda: Path("raw").touch() or hdf5(external=[("raw", 0, h5py.h5f.UNLIMITED)]),
    "links and strangers": linked,
    "virtual": lambda: virtual(X, {"lod": LOD}),
    "MATLAB": lambda: matlab({"X": X, "lod": LOD[None].astype("f8")}),
    "MATLAB, compressed": lambda: matlab({"X": X, "lod": LOD[:, None]}, compression="gzip"),
    "npz": lambda: numpy_zip(np.savez),
    "npz, Fortran": lambda: numpy_zip(np.savez, np.asfortranarray(X)),
    "compressed npz": lambda: numpy_zip(np.savez_compressed, X.astype(">f4")),
    "compressed npz, Fortran": lambda: numpy_zip(np.savez_compressed, np.asfortranarray(X)),
    "ZIP64": zip64,
    "npy": lambda: loose(X),
    "npy, Fortran": lambda: loose(np.asfortranarray(X)),
    "safetensors": lambda: safe("f4"),
    "bfloat16": lambda: safe(ml_dtypes.bfloat16),
    "Paddle": lambda: Path("var").write_bytes(paddle_variable(X, [LOD])) and "var",
}


@pytest.mark.parametrize("form", FORMS)
def test_form(form):
    source = FORMS[form]().split()
    for flags in (["--memory", "300K", "--threads", 2], ["--threads", 1]):
        results = run("sequence-pool", *source, "--pooltype", "max", *flags)
        np.testing.assert_equal(results, opcli.run("sequence-pool", CLEAN, pooltype="MAX"), strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_chosen_rows_of_each_form(form):
    from opcli.storage.formats import open_file

    file, rows = open_file(Path(FORMS[form]().split()[0])), np.array([0, 1, 5, 701, 702, 4000, 8999, 9000])
    source = file.tensor(file.names()[0] if file.single else "X")
    for wanted in (rows, rows[2:]):
        np.testing.assert_array_equal(widened(source.take(wanted)), X[wanted])
    source.verify()


def test_a_sequences_gradient_row_is_read_across_blocks_of_a_compressed_member(monkeypatch, rng):
    monkeypatch.setattr(npz, "SMALL", 256)
    dump = {**CLEAN, "Out@GRAD": rng.random((len(LOD) - 1, 5, 7), "f4")}
    np.savez_compressed("in.npz", **dump)
    for pooltype in ("SQRT", "MAX"):
        expected = opcli.run("sequence-pool-grad", dump, pooltype=pooltype)
        assert_close(run("sequence-pool-grad", "in.npz", "--pooltype", pooltype, "--memory", "50K"), expected)


def test_no_chunk_is_inflated_twice(monkeypatch):
    inflated, inflate = [], hdf5_filters.CODECS[1]
    monkeypatch.setitem(hdf5_filters.CODECS, 1, lambda *args: inflated.append(1) or inflate(*args))
    run("sequence-pool", hdf5(compression="gzip", chunks=(700, 5, 4)), "--memory", "100K", "--threads", 2)
    assert len(inflated) == 13 * 2


def test_chunks_that_were_never_written_hold_the_fill_value():
    with h5py.File(save("in.h5", {"lod": [0, 9000]}), "r+") as file:
        file.create_dataset("X", (9000, 4), "f4", chunks=(3000, 4), compression="gzip", fillvalue=2)[:3000] = 5
    assert run("sequence-pool", "in.h5")["Out"].tolist() == [[3] * 4]


def test_matlab_text_and_empty_arrays():
    source = matlab(
        {"X": np.empty((0, 2)), "lod": np.array([[0.0, 0]]), "pooltype": "max", "pad_value": np.array([[7.0]])}
    )
    results = run("sequence-pool", source)
    assert results["Out"].tolist() == [[7, 7]] and results["MaxIndex"].tolist() == [[-1, -1]]


def test_safetensors_metadata_are_attributes():
    safetensors.numpy.save_file(POOL, "in.safetensors", {"pooltype": "sum", "is_test": "False", "pad_value": "1e3"})
    assert cli("run", "sequence-pool", "in.safetensors", "--json").json["attributes"]["pad_value"]["value"] == 1000
    assert load("in.sequence-pool.h5")["Out"].tolist() == [[4, 6], [5, 9]]


def test_a_paddle_variable_brings_all_its_levels():
    Path("var").write_bytes(paddle_variable(POOL["X"], [[0, 0, 2], [0, 2, 3]]))
    results = run("sequence-pool", "-i", "X=var")
    assert results["Out"].tolist() == POOLED and results["Out@LOD0"].tolist() == [0, 0, 2]


@pytest.mark.parametrize("name", ["-é 12:30 [*].h5", "a.h5:b", "\udcff.h5", "x" * 230 + ".npz"])
def test_odd_file_names(name):
    report = cli("run", "sequence-pool", "--json", "--", save(name, POOL)).json
    assert load(report["output"])["Out"].tolist() == POOLED
