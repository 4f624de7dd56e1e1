"""No file is lost or left half written, whatever happens to a run."""

import errno
import os
import resource
import zipfile

import h5py
import numpy as np
import pytest
from files import virtual
from helpers import POOL, POOLED, cli, finish, folder, refused, run, save, spawn, unwritten

import opcli
from opcli.storage.atomic import atomic, sweep

pytestmark = pytest.mark.usefixtures("here")


def test_a_file_system_without_locks(monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    assert run("sequence-pool", save("in.h5", POOL))["Out"].tolist() == POOLED


@pytest.mark.parametrize("name", ["out.h5", "out.npz"])
def test_only_an_untouched_output_is_replaced_without_force(name):
    source = save("in.h5", POOL)
    save(name, {"precious": [1]})
    assert "--force" in cli("run", "sequence-pool", source, "-o", name, status=2).err
    run("sequence-pool", source, "--force", to=name)
    os.chmod(name, 0o600)
    assert run("sequence-pool", source, to=name)["Out"].tolist() == POOLED
    assert os.stat(name).st_mode & 0o777 == 0o600
    if name.endswith(".h5"):
        with h5py.File(name, "r+") as file:
            file["mine"] = [1, 2]
    else:
        np.savez(name, **dict(np.load(name)), mine=[1, 2])
    assert "--force" in cli("run", "sequence-pool", source, "-o", name, status=2).err


def test_no_file_that_is_read_is_replaced():
    virtual(POOL["X"], {"lod": POOL["X@LOD0"]}), save("more.h5", {})
    os.symlink("in.h5", "soft.h5"), os.link("in.h5", "hard.h5")
    with h5py.File("first.h5", "w") as first, h5py.File("second.h5", "w") as second:
        first["X"], second["X"] = h5py.ExternalLink("second.h5", "X"), h5py.ExternalLink("in.h5", "X")
    before = folder()
    for target in before:
        args = "first.h5", "--with", "more.h5", "-i", "lod=in.h5:lod", "--force", "-o", target
        assert "never replaced" in cli("run", "sequence-pool", *args, status=2).err
    assert folder() == before


def test_an_output_is_written_through_a_symbolic_link():
    os.mkdir("store"), os.symlink("store/real.h5", "out.h5")
    run("sequence-pool", save("in.h5", POOL))
    assert os.path.islink("out.h5") and os.listdir("store") == ["real.h5"]


@pytest.mark.parametrize(("target", "saying"), [("out.txt", "extension"), ("no/out.h5", "no folder")])
def test_bad_output_names(target, saying):
    assert saying in cli("run", "sequence-pool", save("in.h5", POOL), "-o", target, status=2).err


@pytest.mark.parametrize("name", ["out.h5", "out.npz"])
def test_a_bad_label_in_the_last_block(name):
    run("sequence-pool", save("in.h5", POOL), to=name)
    save("in.h5", {"X": np.ones((90_000, 2)), "Label": [0] * 89_999 + [5]})
    before = folder()
    assert "Label[89999, 0] is 5" in cli("run", "cross-entropy", "in.h5", "--memory", "100K", "-o", name, status=2).err
    assert folder() == before


@pytest.mark.parametrize("name", ["out.h5", "out.npz"])
def test_a_full_disk(name):
    run("sequence-pool", save("in.h5", POOL), "--grad-ones", to=name)
    unwritten("in.h5", 300_000, 4, lod=[0, 300_000])
    before = folder()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    process = spawn("run", "sequence-pool", "in.h5", "--grad-ones", "--memory", "1M", "-o", name, preexec_fn=limit)
    assert finish(process, 2).err == f"opcli: {name} cannot be written: File too large\n"
    assert folder() == before


def test_an_output_larger_than_the_disk():
    dump = {"Samples": [[0]], "LogitsDim": [1, 10**15], "SampledLogits@GRAD": [[1.0]]}
    refused("sample-logits-grad", save("in.h5", dump), saying=["8 PB", "Logits@GRAD"])


def test_a_sweep_spares_a_living_run(here):
    with atomic(here / "out") as file:
        sweep(here)
        os.write(file.fd, b"whole")
    assert folder() == {"out": b"whole"}


@pytest.mark.parametrize("name", ["out.h5", "out.npz"])
def test_a_cut_output_is_called_cut(name):
    run("sequence-pool", source := save("in.h5", POOL), to=name)
    os.truncate(name, os.path.getsize(name) // 2)
    assert (
        f"{name} is damaged or cut short" in cli("run", "sequence-pool", source, "-o", name, "--resume", status=2).err
    )


def test_a_scratch_file_without_room_is_a_refusal(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    tensors = {"X": np.ones((2, 8)), "W": np.ones((500, 8), "f4"), "Label": [0, 1]}
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(opcli.InputError, match=r"No space left.*TMPDIR"):
        opcli.run("linear-cross-entropy", tensors, grad_ones=True, memory="4K")


def test_an_npz_output_is_a_valid_zip_file():
    cli("run", "sequence-pool", save("in.h5", POOL), "--pooltype", "MAX", "--memory", 1, "-o", "out.npz")
    with zipfile.ZipFile("out.npz") as file:
        assert file.testzip() is None and {"Out.npy", "MaxIndex.npy"} < set(file.namelist())
