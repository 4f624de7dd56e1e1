"""The CUDA kernels: on a GPU, or on the simulator under NUMBA_ENABLE_CUDASIM=1."""

import json
import os
import re

import numpy as np
import pytest
from helpers import POOL, POOLED, assert_close, assert_recorded, cli, conformance_runs, load, recorded_runs, run, save
from inputs import BAD_VALUES, LARGE, with_gradient
from numba import cuda

import opcli
from opcli import ops
from opcli.checks.conformance import reference
from opcli.kernels.gpu import SIMULATED, launch

RUNS = list(conformance_runs("cuda"))
SOME = [
    each
    for each in RUNS
    if re.search("narrow|nan-and|empty-seq|sparse|uneven|plain|lod|custom", each.id) and "32:" not in each.id + ":"
]


@pytest.fixture(autouse=True, scope="session")
def signatures():
    """Notes the types that each kernel is launched with, for test_compile.py."""
    seen, real_run = set(), launch.Streams.run

    def noting(self, kernel, threads, *args, **options):
        assert not any(isinstance(arg, np.ndarray) for arg in args), "Numba would copy a host array, and wait"
        assert all(arg.is_c_contiguous() for arg in args if launch.is_on_device(arg))
        types = tuple((np.dtype(getattr(arg, "dtype", type(arg))).name, getattr(arg, "ndim", 0)) for arg in args)
        seen.add((kernel.py_func.__module__, kernel.py_func.__name__, types))
        real_run(self, kernel, threads, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.Streams, "run", noting)
        if SIMULATED:  # fresh memory of a GPU holds anything
            patch.setattr(
                cuda, "device_array", lambda shape, dtype: type(cuda.to_device(np.ones(1)))(np.full(shape, 77, dtype))
            )
        yield
    if path := os.environ.get("OPCLI_SIGNATURES"):
        with open(path, "a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in seen)


def on_gpu(each, grad, inputs, **options):
    compat = "paddle" if each.compat else None
    return opcli.run(each.operator.name, inputs, grad=grad, compat=compat, device="gpu", **each.case.attrs, **options)


@pytest.mark.parametrize(("each", "grad"), RUNS)
def test_case(each, grad):
    results = on_gpu(each, grad, each.inputs())
    assert results.keys() == each.expected(grad).keys()
    assert_close(results, each.expected(grad))


@pytest.mark.parametrize(("each", "grad"), SOME)
def test_case_in_small_blocks_with_stored_results(each, grad):
    inputs = each.inputs() | (each.expected(False) if grad else {})
    memory = sum(value.nbytes for value in inputs.values()) // 2
    assert_close(on_gpu(each, grad, inputs, memory=max(memory, 1)), each.expected(grad))


@pytest.mark.parametrize(("each", "grad"), SOME[:: 3 if SIMULATED else 1])
def test_results_stay_on_the_gpu(each, grad):
    results = on_gpu(each, grad, {name: launch.upload(value) for name, value in each.inputs().items()})
    assert all(launch.is_on_device(value) for value in results.values() if value.shape)
    on_host = {name: launch.download(value) if value.shape else value for name, value in results.items()}
    assert_close(on_host, each.expected(grad))


def test_device_arrays_of_other_types_and_beside_host_arrays():
    tensors = {"X": launch.upload(POOL["X"].astype("f2")), "X@LOD0": POOL["X@LOD0"]}
    assert launch.download(opcli.run("sequence-pool", tensors, device="gpu")["Out"]).tolist() == POOLED
    with pytest.raises(opcli.InputError, match="not contiguous"):
        opcli.run("sequence-pool", {**POOL, "X": launch.upload(np.ones((3, 4)))[:, ::2]}, device="gpu")


@pytest.mark.parametrize(("operator", "tensors", "message"), BAD_VALUES)
def test_bad_values_are_refused_as_on_the_cpu(operator, tensors, message):
    with pytest.raises(opcli.InputError, match=re.escape(message)):
        opcli.run(operator, tensors, device="gpu", memory=150)


@pytest.mark.parametrize(("path", "args", "group"), list(recorded_runs()))
def test_recorded_result(here, path, args, group):
    if SIMULATED and max(value.size for value in load(path).values()) > 300:
        pytest.skip("too large for the simulator")
    assert_recorded(run(*args, "--device", "gpu"), path, group)


def test_a_batch_uploads_its_model_once_and_reports_transfers(here, monkeypatch):
    uploads, upload = [], launch.upload
    monkeypatch.setattr(launch, "upload", lambda array: uploads.append(array.shape) or upload(array))
    model = save("model.h5", {"W": np.zeros((2, 5))}, {"num_classes": 3})
    batches = [save(f"{i}.npz", {"X": np.ones((1, 5)), "Label": [i]}) for i in range(3)]
    *reports, total = cli("run", "hsigmoid", *batches, "--with", model, "--device", "gpu", "--json").lines
    assert uploads.count((2, 5)) == 1 and total["total"]["sum"] == pytest.approx(5 * np.log(2))
    assert ("simulator" in reports[0]["device"]) == SIMULATED and "transfer" in reports[0]["seconds"]


def test_out_of_memory_is_a_refusal(monkeypatch):
    class DriverError(Exception):
        code = 2

    def exhausted(*args):
        raise DriverError

    monkeypatch.setattr(launch.Buffers, "get", exhausted)
    with pytest.raises(opcli.InputError, match=r"out of memory.*--memory"):
        opcli.run("sequence-pool", POOL, device="gpu")


def test_an_operator_without_gpu_kernels_does_not_fall_back():
    with pytest.raises(opcli.InputError, match="no kernels for gpu"):
        opcli.run("huffman-tree", {"Counts": [1, 2]}, device="gpu")


def test_grad_check(here):
    assert cli("grad-check", "sequence-pool", save("in.h5", POOL), "--device", "gpu", "--json").json["passed"]


def test_bench_does_not_pass_the_simulator_off_as_a_gpu():
    report = cli("bench", "shard-index", "--device", "gpu", "--seconds", 0, "--json").json
    assert report["simulated"] == ("simulator" in report["device"]) == SIMULATED
    assert (report["rows"][0]["gb_per_second"] is None) == SIMULATED


@pytest.mark.skipif(SIMULATED, reason="needs a GPU")
@pytest.mark.parametrize("memory", [None, "3M"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", LARGE)
def test_large_jobs_against_the_cpu(name, dtype, memory, rng):
    operator, tensors, attrs = LARGE[name](rng)
    operator = ops.find(operator)[0]
    tensors = with_gradient(operator, tensors, attrs, rng, dtype, device="gpu")
    for grad in (False, True)[: 1 + bool(operator.differentiated)]:
        try:
            expected = opcli.run(operator.name, tensors, grad=grad, **attrs)
        except ModuleNotFoundError:  # the CPU's matrix products need threadpoolctl
            expected = reference(operator, tensors, attrs, grad)
        assert_close(opcli.run(operator.name, tensors, grad=grad, device="gpu", memory=memory, **attrs), expected, 4)


@pytest.mark.skipif(SIMULATED, reason="needs a GPU")
def test_long_sums_and_more_than_32_bits_of_entries():
    torch = pytest.importorskip("torch")
    x = torch.full((2**25 + 5, 65), 0.1, device="cuda")
    x[-1] = 7
    tensors = {"X": x, "X@LOD0": [0, len(x) - 1, len(x)]}
    out = torch.as_tensor(opcli.run("sequence-pool", tensors, device="gpu", memory="64G")["Out"], device="cuda")
    np.testing.assert_allclose(out.cpu().numpy(), [[0.1] * 65, [7] * 65], 1e-6)
