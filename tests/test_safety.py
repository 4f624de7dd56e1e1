"""Nothing is lost, whatever happens to a run; and memory stays within its bounds."""

import cProfile
import errno
import multiprocessing
import os
import pstats
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from files import virtual
from helpers import COMMAND, POOL, POOLED, ROOT, cli, environment, finish, load, refused, run, save, spawn
from safetensors.numpy import save_file

import opcli
from opcli.host import arithmetic_dtype
from opcli.storage.atomic import atomic, sweep

pytestmark = pytest.mark.usefixtures("here")


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def unwritten(name, rows, width, **others):
    """A file of any size that takes no room."""
    with h5py.File(save(name, others), "r+") as file:
        file.create_dataset("X", (rows, width), "f4")[-1, -1] = 1
    return name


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


def test_a_job_larger_than_a_memory_cap():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))

    process = spawn("run", "sequence-pool", unwritten("in.h5", 2, 2**29, lod=[0, 2]), "--no-output", preexec_fn=cap)
    assert "of memory, and" in finish(process, 2).err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run(how):
    run("sequence-pool", save("small.h5", POOL))
    with h5py.File(save("in.h5", {"lod": [0, 2**29]}), "r+") as file:
        file.create_dataset("X", (2**29, 64), "f4")  # 137 GB of fill values
    before = folder()
    process = spawn(
        "run", "sequence-pool", "in.h5", "-o", "out.h5", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while process.poll() is None and len(os.listdir()) == len(before):
        time.sleep(0.01)
    time.sleep(0.2)
    process.send_signal(how)
    finish(process, -how if how == signal.SIGKILL else 130)
    assert folder().items() >= before.items() and len(os.listdir()) == len(before) + (how == signal.SIGKILL)
    run("sequence-pool", "small.h5")
    assert sorted(os.listdir()) == sorted(before)


def test_a_sweep_spares_a_living_run(here):
    with atomic(here / "out") as file:
        sweep(here)
        os.write(file.fd, b"whole")
    assert folder() == {"out": b"whole"}


def peak_megabytes(*args):
    script = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *COMMAND, *args, "-q"], env=environment())) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="counts in Linux's units, on a sparse file")
@pytest.mark.parametrize(
    "args", ["run sequence-pool", "run sequence-pool --pooltype max --grad-ones", "inspect", "compare in.h5"]
)
def test_memory_does_not_follow_the_file(args):
    peaks = []
    for rows in (5000, 500_000, 2_000_000):  # the first compiles
        unwritten("in.h5", rows, 128, lod=np.append(np.arange(0, rows // 2, 500), rows))
        peaks.append(peak_megabytes(*args.split(), "in.h5"))
    assert peaks[2] < min(peaks[1] + 100, 450), peaks


def test_a_table_larger_than_memory():
    """In a sparse file. Only the rows on the paths are read, whether the gradient is sparse or not."""
    rows = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024
    with h5py.File(save("in.h5", {"X": np.ones((50, 256), "f4"), "Label": np.arange(50) * (rows // 50)}), "r+") as file:
        file.create_dataset("W", (rows, 256), "f4")[0] = 2.0**-8
        file.attrs["num_classes"] = rows + 1
    run("hsigmoid", "in.h5", "--ignore", "Bias"), run("hsigmoid", "in.h5", "--grad-ones", "--is-sparse")
    assert peak_megabytes("run", "hsigmoid", "in.h5", "--grad-ones", "--is-sparse", "-o", "out.h5") < 300
    assert load("out.h5")["W@GRAD@HEIGHT"] == rows
    assert np.isclose(run("hsigmoid", "in.h5")["PreOut"], np.log1p(np.e)).sum() == 50


def pooled(_=None):
    big = {"X": np.ones((300_000, 8), "f4"), "X@LOD0": np.arange(0, 300_001, 3)}
    return opcli.run("sequence-pool", big, pooltype="SUM", threads=3, memory="4M")["Out"].mean()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_fork_and_from_threads():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(pooled, range(12))) == [3] * 12
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert processes.map_async(pooled, range(4)).get(60) == [3] * 4


def test_the_cache_through_cold_starts_damage_and_an_edit(here):
    shutil.copytree(ROOT / "opcli", "copy/opcli", ignore=shutil.ignore_patterns("__pycache__"))
    settings = {"NUMBA_CACHE_DIR": here / "cache", "PYTHONPATH": here / "copy"}
    sources = [
        save(f"{i}.h5", {"X": np.array([[0.5]], dtype), "Label": [0]}) for i, dtype in enumerate(["f4", "f8"] * 2)
    ]

    def losses(*files):
        processes = [spawn("run", "cross-entropy", file, "--json", env=settings) for file in files]
        return [finish(process).json["loss"]["sum"] for process in processes]

    def entries():
        return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*") if path.is_file()}

    assert losses(*sources) == pytest.approx([np.log(2)] * 4)
    warm = entries()
    assert len(warm) == 2 and losses(*sources[:2]) == pytest.approx([np.log(2)] * 2) and entries() == warm
    first, second = warm
    first.write_bytes(second.read_bytes())  # whole, but of another type
    second.write_bytes(second.read_bytes()[:-9] + bytes(9))
    assert losses(*sources[:2]) == pytest.approx([np.log(2)] * 2)
    helper = Path("copy/opcli/kernels/scalars.py")
    helper.write_text(helper.read_text().replace("-HUGE, values))", "-HUGE, values * 3))"))
    assert losses(sources[0]) == pytest.approx([3 * np.log(2)])


def test_without_any_place_for_a_cache(here):
    Path("file").touch()
    finish(spawn("run", "sequence-pool", save("in.h5", POOL), env={"NUMBA_CACHE_DIR": here / "file" / "cache"}))
    assert load("in.sequence-pool.h5")["Out"].tolist() == POOLED


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_whose_kernels_are_cached_loads_neither_numba_nor_what_other_formats_need(dtype):
    save_file({**POOL, "X": POOL["X"].astype(arithmetic_dtype(dtype))}, "in.safetensors")
    assert run("sequence-pool", "in.safetensors")["Out"].tolist() == POOLED
    script = "import sys; from opcli.cli import invoke; invoke(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "run", "sequence-pool", "in.safetensors", "-q"]
    loaded = set(subprocess.check_output(command, env=environment(), text=True).split())
    assert "llvmlite" in loaded
    assert not {"numba", "torch", "pyarrow", "cuda.bindings", "hdf5plugin", "ml_dtypes", "fsspec"} & loaded


@pytest.mark.parametrize("name", ["out.h5", "out.npz"])
def test_a_cut_output_is_called_cut(name):
    run("sequence-pool", source := save("in.h5", POOL), to=name)
    os.truncate(name, os.path.getsize(name) // 2)
    assert (
        f"{name} is damaged or cut short" in cli("run", "sequence-pool", source, "-o", name, "--resume", status=2).err
    )


def test_the_dense_gradient_of_a_large_table():
    np.lib.format.open_memmap("w.npy", "w+", "f4", (2_000_000, 128))
    args = "embedding-pool", str(save("in.npz", {"Ids": np.arange(0, 2_000_000, 999), "lod": [0, 2003]})), "--grad-ones"
    cli("run", *args, "-i", "W=w.npy", "--no-output")
    assert peak_megabytes("run", *args, "-i", "W=w.npy", "-o", "out.h5") < 300
    with h5py.File("out.h5") as file:
        np.testing.assert_allclose(file["W@GRAD"][998:1001, 0], [0, 1 / 2003, 0])


def test_a_scratch_file_without_room_is_a_refusal(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    tensors = {"X": np.ones((2, 8)), "W": np.ones((500, 8), "f4"), "Label": [0, 1]}
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(opcli.InputError, match=r"No space left.*TMPDIR"):
        opcli.run("linear-cross-entropy", tensors, grad_ones=True, memory="4K")


def test_the_work_for_a_group_does_not_grow_with_the_groups():
    def calls(count):
        layer = {"X": POOL["X"], "W": POOL["X"], "Label": [0, 1, 2], "fc.weight": POOL["X"], "fc.bias": [1, 2, 3]}
        source = save("in.h5", {f"step_{at}/{name}": value for at in range(count) for name, value in layer.items()})
        with cProfile.Profile() as profile:
            cli("run", "linear-cross-entropy", f"{source}:/step_*", "--no-output", "-q")
            cli("inspect", source, "-q")
        return pstats.Stats(profile).total_calls / count

    calls(1)
    assert calls(80) < 1.05 * calls(10)
