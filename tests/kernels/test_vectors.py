"""The vector functions against long double, and the kernels on machines with narrower registers."""

import platform
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, SCE, environment

import opcli
from opcli.host import arithmetic_dtype
from opcli.kernels import LANES, native
from opcli.kernels.launch import HOST
from opcli.kernels.primitives import exp_nonpositive, expm1_nonpositive, load, log, log1p, log1p_unit, store, store_over
from opcli.kernels.tables import gather

SPECIAL = [0, np.inf, np.nan]
FUNCTIONS = {
    "log": (np.log, lambda x: [*x, -1, *SPECIAL]),
    "log1p": (np.log1p, lambda x: [*x, *-x[x < 0.7], 0, np.nan]),
    "log1p_unit": (np.log1p, lambda x: [*x[x <= 1], *-x[x <= 0.5], 0, np.nan]),
    "exp_nonpositive": (np.exp, lambda x: -np.array([*x, *SPECIAL])),
    "expm1_nonpositive": (np.expm1, lambda x: -np.array([*x, *SPECIAL])),
}


def apply_each(i, x, out):
    """In the order of FUNCTIONS."""
    values, c = load(x, 0, i * LANES), i * LANES
    store(out, 0, c, log(values))
    store(out, 1, c, log1p(values))
    store(out, 2, c, log1p_unit(values))
    store(out, 3, c, exp_nonpositive(values))
    store(out, 4, c, expm1_nonpositive(values))


def number_rows(start, stop, out):
    for i in range(start, stop):
        for c in range(0, out.shape[1], 16):
            store_over(out, i, c, i, stop)


def test_the_same_bits_wherever_the_arrays_lie(rng):
    logits, labels, room = rng.normal(size=(9, 5001)).astype("f4"), rng.integers(0, 5001, 9), np.empty(50_000, "f4")
    results, kept = set(), []
    for shift in range(16):
        (moved := room[shift:][: logits.size].reshape(logits.shape))[...] = logits
        kept.append(
            (np.empty(200_000 + 16 * shift, "u1"), opcli.run(SCE, {"Logits": moved, "Label": labels}, grad_ones=True))
        )
        results.add(kept[-1][1]["Logits@GRAD"].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, dtype):
    (exact, domain), info = FUNCTIONS[name], np.finfo(dtype)
    sizes = np.concatenate(
        [np.geomspace(float(info.smallest_subnormal), float(info.max) / 4, 3001), np.linspace(0, 3, 5000)]
    )
    x = np.array([domain(sizes)], dtype)
    results = np.empty((len(FUNCTIONS), x.size), dtype)
    HOST.run(apply_each, HOST.vectors(x.size), 0, x, results)
    out = results[[list(FUNCTIONS).index(name)]]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, exact(x.astype(np.longdouble)).astype(dtype), 3 * info.eps, info.tiny)


@pytest.mark.parametrize("width", [1, 5, 15, 16, 17, 40])
def test_a_store_never_spills_into_another_threads_rows(width):
    out, rows = np.full((60, width), -1.0), np.arange(60)[:, None]
    native.call(number_rows, 3, 30, (out,))
    assert (out == np.where((rows >= 3) & (rows < 30), rows, -1)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_pattern_is_read_exactly(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(arithmetic_dtype(dtype)).reshape(-1, 32)
    out = opcli.run("sequence-pool", {"X": x, "X@LOD0": np.arange(len(x) + 1)}, pooltype="FIRST")["Out"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out, x.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_store_rounds_to_the_nearest_16_bit_number(dtype):
    """At each float32 whose low bits are on or beside a tie of either type."""
    low = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low).view("f4")
    with np.errstate(all="ignore"):
        expected = x.astype(arithmetic_dtype(dtype)).astype("f4")
        np.testing.assert_array_equal(gather(HOST, x, arithmetic_dtype(dtype)).astype("f4"), expected)


@pytest.mark.parametrize("array", [np.ones((4, 6))[:, ::2], np.ones((2, 3), ">f8"), np.ones((2, 3)).view(np.matrix)])
def test_a_kernel_never_misreads_an_array(array):
    with pytest.raises(TypeError, match="plain arrays"):
        HOST.run(number_rows, 1, 0, array)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.thorough
def test_a_processor_without_wide_registers_or_float16():
    cases = "max-wide or sum-narrow or three-labels-f or softmax-cross-entropy:masked-f"
    chosen = f"16_bit_ or (test_case and not file and float32 and ({cases}))"
    command = [sys.executable, "-m", "pytest", "-q", "tests/ops/test_conformance.py", __file__, "-k", chosen]
    settings = environment(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
