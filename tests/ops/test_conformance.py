"""Every operator against its reference and against recorded results, at every block size; and what it must refuse."""

import h5py
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_conforms,
    assert_narrow_gradients,
    assert_random_cases_conform,
    assert_recorded,
    assert_refused,
    call,
    conformance_runs,
    load,
    operators_on,
    recorded_runs,
    refusal_runs,
    run,
    save,
)

from opcli import ops
from opcli.checks.conformance import directions, is_small
from opcli.checks.problem import Problem
from opcli.checks.reference import reference

pytestmark = pytest.mark.usefixtures("dirty_buffers")
RUNS = list(conformance_runs())


@pytest.mark.parametrize("each", RUNS)
def test_case(each):
    """The second call without a budget takes the kept plan."""
    problem = each.problem()
    for grad in directions(each.operator):
        inputs = problem.inputs(grad)
        before = {name: value.tobytes() for name, value in inputs.items()}
        assert_conforms(problem, grad, first := call(problem, grad, inputs))
        np.testing.assert_equal(again := call(problem, grad, inputs), first)
        for memory in (1, 1500) if is_small(each.case) else (30_000,):
            assert_close(call(problem, grad, inputs, memory=memory), first, slack=10)
        assert {name: value.tobytes() for name, value in inputs.items()} == before
        assert not any(
            np.shares_memory(out, given) for out in (*first.values(), *again.values()) for given in inputs.values()
        )


@pytest.mark.parametrize(
    "each", [run for run in RUNS if run.values[0].dtype in ("", "float64") and is_small(run.values[0].case)]
)
def test_case_from_file_to_file(here, each):
    problem, suffix = each.problem(), (".h5", ".npz")[len(each.name) % 2]
    source = save("in" + suffix, problem.tensors, problem.attrs)
    for grad in directions(each.operator):
        assert_conforms(
            problem, grad, run(each.operator.name, source, *["--grad"] * grad, "--memory", "700", to="out" + suffix)
        )


@pytest.mark.parametrize(
    "each", [run for run in RUNS if run.values[0].operator.stored and run.values[0].dtype == "float32"]
)
def test_gradient_with_the_stored_results(each):
    problem = each.problem()
    stored = {
        name: value
        for name, value in reference(problem, False).items()
        if any(name == t.name for t in each.operator.stored)
    }
    for memory in (900 if is_small(each.case) else 90_000, None, None):
        assert_close(call(problem, True, problem.tensors | stored, memory=memory), reference(problem, True), slack=10)


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
def test_random_cases(operator):
    assert_random_cases_conform(operator)


@pytest.mark.parametrize(
    "each", [run for run in RUNS if run.values[0].operator.differentiated and run.values[0].dtype == "bfloat16"]
)
def test_gradient_in_16_bits(each):
    for memory in (None, 1500):
        assert_narrow_gradients(each.problem(), memory=memory)


@pytest.mark.parametrize("memory", [1, None])
@pytest.mark.parametrize(("operator", "refusal"), list(refusal_runs()))
def test_refusal(operator, refusal, memory):
    assert_refused(operator, refusal, memory=memory)


@pytest.mark.parametrize(("path", "args", "group"), list(recorded_runs()))
def test_recorded_result(here, path, args, group):
    assert_recorded(run(*args), path, group)


@pytest.mark.parametrize(("path", "args", "group"), list(recorded_runs()))
def test_the_references_give_the_recorded_results_too(path, args, group):
    operator, grad = ops.find(args[0])[0], "--grad" in args
    with h5py.File(path) as file:
        attrs = {a.name: np.asarray(file.attrs[a.name]).item() for a in operator.attributes if a.name in file.attrs}
    wanted = {tensor.name for tensor in operator.reads(grad)}
    tensors = {name: value for name, value in load(path).items() if name.partition("@LOD")[0] in wanted}
    assert_recorded(reference(Problem(operator, tensors, attrs, "--compat" in args), grad), path, group)
