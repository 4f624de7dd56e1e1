"""The vector functions against long double, and the kernels on machines with narrower registers."""

import platform
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, environment
from opcli.kernels.jit import helper, kernel
from opcli.kernels.simd import load, store, store_over

from opcli.host import buffers
from opcli.kernels import functions

SPECIAL = [0, np.inf, np.nan]
FUNCTIONS = {
    "log": (np.log, lambda x: [*x, -1, *SPECIAL]),
    "log1p": (np.log1p, lambda x: [*x, *-x[x < 0.7], 0, np.nan]),
    "log1p_unit": (np.log1p, lambda x: [*x[x <= 1], *-x[x <= 0.5], 0, np.nan]),
    "exp_nonpositive": (np.exp, lambda x: -np.array([*x, *SPECIAL])),
    "expm1_nonpositive": (np.expm1, lambda x: -np.array([*x, *SPECIAL])),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, dtype):
    import numba

    function, (exact, domain), info = getattr(functions, name), FUNCTIONS[name], np.finfo(dtype)

    @helper
    def apply(x, out):
        for c in range(0, x.shape[1], 16):
            store(out, 0, c, function(load(x, 0, c)))

    sizes = np.concatenate(
        [np.geomspace(float(info.smallest_subnormal), float(info.max) / 4, 3001), np.linspace(0, 3, 5000)]
    )
    x = np.array([domain(sizes)], dtype)
    out = np.empty_like(x)
    numba.njit(lambda x, out: apply(x, out))(x, out)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, exact(x.astype(np.longdouble)).astype(dtype), 3 * info.eps, info.tiny)


@kernel
def number_rows(start, stop, out):
    for i in range(start, stop):
        for c in range(0, out.shape[1], 16):
            store_over(out, i, c, i, stop)


@pytest.mark.parametrize("width", [1, 5, 15, 16, 17, 40])
def test_a_store_never_spills_into_another_threads_rows(width):
    out, rows = np.full((60, width), -1.0), np.arange(60)[:, None]
    number_rows(3, 30, out)
    assert (out == np.where((rows >= 3) & (rows < 30), rows, -1)).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("cpu", ["haswell", "generic"])
def test_narrower_registers(cpu):
    if cpu == "haswell" and not np._core._multiarray_umath.__cpu_features__["AVX2"]:
        pytest.skip("this machine has no AVX2")
    chosen = "test_case and not file and float32 and None and (wide or narrow or three-labels or masked)"
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_conformance.py", "-k", chosen]
    settings = environment(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


def test_memory_is_recycled_only_when_no_view_of_it_is_left():
    first = buffers.empty((3 << 20,), "f4")
    address, view = first.ctypes.data, first[5:].reshape(-1, 1).view("i4")
    del first
    second = buffers.empty((3 << 20,), "f4")
    assert second.ctypes.data != address
    del view
    assert address in [
        array.ctypes.data for array in [buffers.empty((3 << 20,), "f4") for _ in range(len(buffers._idle))]
    ]


def test_idle_memory_is_capped(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_IDLE", 20 << 20)
    held = [buffers.empty((8 << 20,), "u1") for _ in range(5)]
    held.clear()
    assert sum(map(len, buffers._idle)) <= 20 << 20
