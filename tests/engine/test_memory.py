"""Memory and work stay within their bounds."""

import cProfile
import os
import pstats
import resource
import subprocess
import sys

import h5py
import numpy as np
import pytest
from helpers import COMMAND, POOL, cli, environment, finish, load, run, save, spawn, unwritten

pytestmark = pytest.mark.usefixtures("here")


def peak_megabytes(*args):
    script = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *COMMAND, *args, "-q"], env=environment())) / 1024


def test_a_job_larger_than_a_memory_cap():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))

    process = spawn("run", "sequence-pool", unwritten("in.h5", 2, 2**29, lod=[0, 2]), "--no-output", preexec_fn=cap)
    assert "of memory, and" in finish(process, 2).err


@pytest.mark.skipif(sys.platform != "linux", reason="counts in Linux's units, on a sparse file")
@pytest.mark.parametrize(
    "args", ["run sequence-pool", "run sequence-pool --pooltype max --grad-ones", "inspect", "compare in.h5"]
)
@pytest.mark.thorough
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


def test_the_dense_gradient_of_a_large_table():
    np.lib.format.open_memmap("w.npy", "w+", "f4", (2_000_000, 128))
    args = "embedding-pool", str(save("in.npz", {"Ids": np.arange(0, 2_000_000, 999), "lod": [0, 2003]})), "--grad-ones"
    cli("run", *args, "-i", "W=w.npy", "--no-output")
    assert peak_megabytes("run", *args, "-i", "W=w.npy", "-o", "out.h5") < 300
    with h5py.File("out.h5") as file:
        np.testing.assert_allclose(file["W@GRAD"][998:1001, 0], [0, 1 / 2003, 0])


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
