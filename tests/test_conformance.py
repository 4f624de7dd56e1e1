"""Every operator against its reference and against recorded results, at every block size."""

import numpy as np
import pytest
from helpers import assert_close, assert_recorded, conformance_runs, load, recorded_runs, run, save

import opcli
from opcli import ops
from opcli.checks.conformance import reference

pytestmark = pytest.mark.usefixtures("dirty_buffers")
RUNS = list(conformance_runs())


@pytest.mark.parametrize("memory", [1, 1500, None])
@pytest.mark.parametrize(("each", "grad"), RUNS)
def test_case(each, grad, memory):
    inputs = each.inputs()
    before = {name: value.copy() for name, value in inputs.items()}
    compat = "paddle" if each.compat else None
    results = opcli.run(each.operator.name, inputs, grad=grad, memory=memory, compat=compat, **each.case.attrs)
    assert results.keys() == each.expected(grad).keys()
    assert_close(results, each.expected(grad))
    np.testing.assert_equal(inputs, before)
    assert not any(np.shares_memory(out, given) for out in results.values() for given in inputs.values())


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize(("each", "grad"), [run for run in RUNS if "float32" not in run.id and "compat" not in run.id])
def test_case_from_file_to_file(here, each, grad, suffix):
    source = save("in" + suffix, each.inputs(), each.case.attrs)
    results = run(each.operator.name, source, *["--grad"] * grad, "--memory", "700", to="out" + suffix)
    assert results.keys() == each.expected(grad).keys()
    assert_close(results, each.expected(grad))


@pytest.mark.parametrize(("each", "grad"), [run for run in RUNS if run.values[1] and run.values[0].operator.stored])
def test_gradient_with_the_stored_results(each, grad):
    settings = {"compat": "paddle" if each.compat else None, **each.case.attrs}
    dump = each.inputs() | each.expected(False)
    assert_close(opcli.run(each.operator.name, dump, grad=True, memory=900, **settings), each.expected(True))


@pytest.mark.parametrize(("path", "args", "group"), list(recorded_runs()))
def test_recorded_result(here, path, args, group):
    assert_recorded(run(*args), path, group)


@pytest.mark.parametrize(("path", "args", "group"), list(recorded_runs()))
def test_the_references_give_the_recorded_results_too(path, args, group):
    import h5py

    with h5py.File(path) as file:
        attrs = {name: np.asarray(value).item() for name, value in file.attrs.items()}
    results = reference(ops.find(args[0])[0], load(path), attrs, "--grad" in args, "--compat" in args)
    assert_recorded(results, path, group)
