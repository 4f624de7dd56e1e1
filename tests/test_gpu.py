"""The proofs that need no GPU. Their settings exclude each other, so each gets its own process."""

import importlib.util
import os
import subprocess
import sys

import pytest
from helpers import POOL, ROOT, environment, finish, save, spawn
from servers import program


def pytest_in_a_process(file, *options, **settings):
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", f"tests/gpu/{file}", *options]
    done = subprocess.run(command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


def require_numba_cuda():
    if importlib.util.find_spec("numba_cuda") is None and not os.environ.get("CI"):
        pytest.skip("numba-cuda is not installed, so the kernels are not compiled")


def test_kernels_run_on_the_simulator_and_compile_for_real_cards(tmp_path):
    noted = tmp_path / "signatures"
    pytest_in_a_process("test_kernels.py", NUMBA_ENABLE_CUDASIM=1, OPCLI_SIGNATURES=noted)
    require_numba_cuda()
    pytest_in_a_process("test_compile.py", NUMBA_ENABLE_CUDASIM=0, OPCLI_SIGNATURES=noted)


def test_the_host_code_runs_on_numba_cuda_with_a_mock_driver(tmp_path):
    require_numba_cuda()
    driver, folder = tmp_path / "libcuda.so.1", ROOT / "tests" / "gpu"
    flags = "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"
    subprocess.run([program("cc"), *flags, "-o", driver, folder / "mock_driver.c", "-ldl"], check=True)
    settings = {"NUMBA_CUDA_DRIVER": driver, "LD_LIBRARY_PATH": tmp_path, "NUMBA_ENABLE_CUDASIM": 0}
    chosen = "not (large_jobs or 32_bits or recorded or bench or float64)"
    options = "-p", "interpreter", "-k", chosen, "-W", "ignore"
    pytest_in_a_process("test_kernels.py", *options, PYTHONPATH=f"{ROOT}:{folder}", **settings)


def test_without_a_gpu_the_run_is_refused(here):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": 0}
    ran = finish(spawn("run", "sequence-pool", save("in.h5", POOL), "--device", "gpu", env=hidden), status=2)
    assert "no usable GPU" in ran.err and os.listdir() == ["in.h5"]
