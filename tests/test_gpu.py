"""The proofs that need no GPU. The simulator and the compiler exclude each other, so each gets its own process."""

import importlib.util
import os
import subprocess
import sys

import pytest
from helpers import POOL, ROOT, environment, finish, save, spawn


def pytest_in_a_process(file, **settings):
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", f"tests/gpu/{file}"]
    done = subprocess.run(command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


def test_kernels_run_on_the_simulator_and_compile_for_real_cards(tmp_path):
    noted = tmp_path / "signatures"
    pytest_in_a_process("test_kernels.py", NUMBA_ENABLE_CUDASIM=1, OPCLI_SIGNATURES=noted)
    if importlib.util.find_spec("numba_cuda") is None and not os.environ.get("CI"):
        pytest.skip("simulated, but not compiled: numba-cuda is not installed")
    pytest_in_a_process("test_compile.py", NUMBA_ENABLE_CUDASIM=0, OPCLI_SIGNATURES=noted)


def test_without_a_gpu_the_run_is_refused(here):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": 0}
    ran = finish(spawn("run", "sequence-pool", save("in.h5", POOL), "--device", "gpu", env=hidden), status=2)
    assert "no usable GPU" in ran.err and os.listdir() == ["in.h5"]
