"""A file that cannot give the right result is refused, with the cause."""

import io
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from files import paddle_variable, virtual
from helpers import POOL, refused, save
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opcli.errors import InputError
from opcli.storage.formats import open_file

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]
X, LOD = POOL.values()
BIG = {"X": np.random.default_rng(0).random((200_000, 2), "f4"), "X@LOD0": np.array([0, 200_000])}


def written(name, data):
    Path(name).write_bytes(data)
    return name


def cut(name):
    return written(name, Path(name).read_bytes()[: os.path.getsize(name) * 3 // 4])


def flipped(name):
    data = bytearray(Path(name).read_bytes())
    data[len(data) // 2] ^= 1
    return written(name, data)


def with_x(make):
    with h5py.File(save("in.h5", {"lod": LOD}), "r+") as file:
        made = make(file)
        file.update({} if "X" in file else {"X": made})
    return "in.h5"


def boastful(compression):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**13, 2)})
    with zipfile.ZipFile(save("in.npz", {"lod": [0, 10**13]}), "a", compression) as archive:
        archive.writestr("X.npy", header.getvalue() + bytes(64))
    return "in.npz"


def zipped(*names):
    with zipfile.ZipFile("in.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return "in.zip"


def never_written(**options):
    with h5py.File(save("in.h5", {"lod": [0, 10**13]}), "r+") as file:
        file.create_dataset("X", (10**13, 2), "f4", **options)
    return "in.h5"


CUT, CHECKSUM = "damaged or cut short", "CRC-32"
BROKEN = {
    "cut HDF5": (lambda: cut(save("in.h5", BIG)), ["in.h5", CUT]),
    "cut NPZ": (lambda: cut(save("in.npz", BIG)), ["in.npz", CUT]),
    "cut npy": (lambda: np.save("x.npy", BIG["X"]) or cut("x.npy"), ["x.npy", CUT, "[200000, 2]"]),
    "cut safetensors": (lambda: safetensors.numpy.save_file(BIG, "in.st") or cut("in.st"), ["in.st", CUT]),
    "cut Paddle": (lambda: written("var", paddle_variable(X, [LOD])[:-1]), CUT),
    "combined Paddle": (lambda: written("var", paddle_variable(X, [LOD]) * 2), "There is: 0, 1"),
    "NPZ checksum": (lambda: flipped(save("in.npz", BIG)), ["in.npz: X", CHECKSUM]),
    "compressed NPZ": (lambda: np.savez_compressed("in.npz", **BIG) or flipped("in.npz"), ["in.npz: X", "damaged"]),
    "gzip chunk": (lambda: flipped(save("in.h5", BIG, compression="gzip")), ["in.h5: X", "damaged"]),
    "HDF5 checksum": (lambda: flipped(save("in.h5", BIG, fletcher32=True)), ["in.h5: X", "damaged"]),
    "boastful NPZ": (lambda: boastful(zipfile.ZIP_STORED), "more than the file holds"),
    "boastful compressed NPZ": (lambda: boastful(zipfile.ZIP_DEFLATED), "more than the file holds"),
    "boastful Paddle": (lambda: written("var", paddle_variable(X, [LOD], (2**40, 2**40))), "its header claims"),
    "never written": (never_written, "never written"),
    "chunks never written": (lambda: never_written(chunks=(1000, 2)), "never written"),
    "soft link": (lambda: with_x(lambda file: h5py.SoftLink("/gone")), ["dangling", "/gone"]),
    "link to itself": (lambda: with_x(lambda file: h5py.SoftLink("/X")), "dangling"),
    "external link": (lambda: with_x(lambda file: h5py.ExternalLink("gone.h5", "X")), ["dangling", "gone.h5"]),
    "virtual: no file": (lambda: (virtual(X, {"lod": LOD}), os.remove("b.h5"))[0], ["b.h5", "missing"]),
    "virtual: no dataset": (lambda: (virtual(X, {"lod": LOD}), save("b.h5", {}))[0], ["b.h5:part", "missing"]),
    "virtual: short": (lambda: (virtual(X, {"lod": LOD}), save("b.h5", {"part": X[:1]}))[0], ["b.h5", "cut short"]),
    "external storage": (
        lambda: with_x(lambda f: f.create_dataset("X", (3, 2), "f4", external="raw")),
        "raw, which is missing",
    ),
    "unknown filter": (
        lambda: with_x(lambda f: f.create_dataset("X", (3, 2), "f4", compression=399, allow_unknown_filter=True)),
        "filter 399",
    ),
    "variable length": (lambda: with_x(lambda f: f.create_dataset("X", (3,), h5py.vlen_dtype("f4"))), "offsets"),
    "objects": (lambda: save("in.npz", {"X": np.array([X[:2], X[2:]], object), "lod": LOD}), "np.concatenate"),
    "pickled attribute": (lambda: save("in.npz", {**POOL, "pooltype": np.array(None)}), "unpickled"),
    "compound": (lambda: with_x(lambda file: np.zeros(3, [("a", "f4"), ("b", "i4")])), "compound type (a, b)"),
    "complex": (lambda: with_x(lambda file: X * 1j), "complex"),
    "text": (lambda: with_x(lambda file: ["a", "b", "c"]), "holds text"),
    "void": (lambda: save("in.npz", {**POOL, "X": X.astype(ml_dtypes.bfloat16)}), "bfloat16"),
    "empty file": (lambda: written("in.h5", b""), "is empty"),
    "CSV": (lambda: written("in.h5", b"1,2\n3,4\n"), "another format"),
    "cut pickle": (lambda: written("m.pdparams", pickle.dumps(POOL)[:-9]), CUT),
    "empty checkpoint": (lambda: zipped("m/data.pkl"), CUT),
    "URL": (lambda: "https://me:secret@example.org/in.h5?key=secret", ["opcli: https://example.org/in.h5 is a URL"]),
    "other ZIP": (lambda: zipped("a.txt"), "no .npy member"),
    "old MATLAB": (lambda: written("in.mat", b"MATLAB 5.0 MAT-file" + bytes(200)), "-v7.3"),
    "pipe": (lambda: os.mkfifo("pipe") or "pipe", "not a regular file"),
    "no group": (lambda: f"{save('in.h5', {'a/X': X})}:/b", "Its groups are: a"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file(name):
    make, saying = BROKEN[name]
    refused("sequence-pool", make(), "--memory", "1M", saying=saying)


def test_damage_is_named_before_the_bad_label_that_it_causes():
    source = flipped(save("in.npz", {"X": np.zeros(400_000, int), "index_num": 1, "nshards": 1, "shard_id": 0}))
    refused("shard-index", source, "--memory", "1M", saying=CHECKSUM)


@pytest.mark.parametrize("mode", ["", ", libver='latest', locking=False"])
def test_a_file_that_a_writer_holds(mode):
    script = f"import h5py; f = h5py.File('in.h5', 'w'{mode}); f['X'] = [1]; f.flush(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        refused("sequence-pool", "in.h5", saying="open for writing")
        writer.communicate(b"\n")


VARIABLE = paddle_variable(X, [[0, 2], LOD])
edits = st.tuples(st.integers(0, len(VARIABLE)), st.integers(0, 9), st.binary(max_size=9))


@settings(max_examples=1500)
@given(st.lists(edits, min_size=1, max_size=3))
def test_fuzzing_the_paddle_parser(changes):
    """Whatever the bytes, it refuses or gives tensors that lie inside the file; and its own checks do the refusing."""
    data = bytearray(VARIABLE)
    for at, removed, added in changes:
        data[at : at + removed] = added
    assume(data[:4] == VARIABLE[:4])  # else it may be a file of another format
    try:
        file = open_file(Path(written("var", data)))
        source = file.tensor(file.names()[0])
    except InputError as error:
        assert type(error.__cause__) in (ValueError, type(None))
    else:
        assert sum(len(each.whole().tobytes()) for each in (source, *source.lod) if each.nbytes) < len(data)
