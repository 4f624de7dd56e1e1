"""The cache of compiled kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import POOL, POOLED, ROOT, environment, finish, load, run, save, spawn
from safetensors.numpy import save_file

from opcli.host import arithmetic_dtype

pytestmark = pytest.mark.usefixtures("here")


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
