"""The compiled GPU kernels and their host code: on the PTX runner, or with OPCLI_TEST_GPU=card on a real card."""

import os
import zlib
from functools import partial

import helpers
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_conforms,
    assert_recorded,
    cli,
    conformance_runs,
    operators_on,
    recorded_runs,
    refusal_runs,
    run,
)
from inputs import LARGE, large, layer
from ptx.counts import on_card
from ptx.runner import ORDERS, Runner
from ptx.stubs import installed

import opcli
from opcli.checks.conformance import Conformance, cases_of, directions, is_small
from opcli.checks.reference import reference
from opcli.checks.rounding import HALF_STEPS
from opcli.host import arithmetic_dtype
from opcli.kernels.gpu.card import DeviceArray
from opcli.ops.case import Case, offsets
from opcli.ops.tensors import Role

ON_CARD = os.environ.get("OPCLI_TEST_GPU") == "card"
needs_card = pytest.mark.skipif(not ON_CARD, reason="it is too large for the PTX runner, or needs PyTorch on a card")


@pytest.fixture(autouse=True)
def gpu(request):
    """Each test gets one of the orders of the streams, and of the threads."""
    if ON_CARD:
        yield None
        return
    choice = zlib.crc32(request.node.name.encode())
    with installed(Runner(ORDERS[choice % 3], choice & 4 > 0)) as runner:
        yield runner


call = partial(helpers.call, device="gpu")


def is_worth_compiling(each):
    """Each type needs kernels of its own, so the runner takes the types other than float32 on one case only."""
    return ON_CARD or each.dtype in ("", "float32") or each.case.name == cases_of(each.operator)[0].name


def rounds_slopes(each, grad):
    return grad and bool(each.operator.heads) and each.dtype in ("float16", "bfloat16")


@pytest.mark.parametrize("operator", operators_on("cuda"), ids=lambda operator: operator.name)
def test_a_job_agrees_with_the_cpu(operator):
    problem = Conformance(operator, cases_of(operator)[0], "float32").problem()
    for grad in directions(operator):
        tensors = problem.inputs(grad)
        assert_close(call(problem, grad, tensors), call(problem, grad, tensors, device="cpu"), slack=10)


@pytest.mark.parametrize("each", list(conformance_runs("cuda", is_worth_compiling)))
def test_cases(each):
    """From the host; then on the card, the second time with a kept plan; then a few rows at a time."""
    problem = each.problem()
    for grad in directions(each.operator):
        tensors = problem.inputs(grad)
        assert_conforms(problem, grad, first := call(problem, grad, tensors), rounds=rounds_slopes(each, grad))
        others = [call(problem, grad, on_card(tensors)) for _ in range(2)]
        assert all(type(value) is DeviceArray for value in others[-1].values() if value.shape)
        for results in others + ([call(problem, grad, tensors, memory=900)] if is_small(each.case) else []):
            assert_close(results, first, slack=1000 if rounds_slopes(each, grad) else 10)


@pytest.mark.parametrize("operator", [op for op in operators_on("cuda") if op.differentiated], ids=lambda op: op.name)
def test_gradient_in_16_bits(operator):
    dtype = "float16" if operator.pools else "bfloat16"
    if ON_CARD and any(each.role is Role.TABLE for each in operator.inputs):
        pytest.skip("a card adds a table's terms in another order each time")
    helpers.assert_narrow_gradients(Conformance(operator, cases_of(operator)[0], dtype).problem(), "gpu")


@pytest.mark.parametrize("size", [1, 1e-7, 1e6])
@pytest.mark.parametrize(("dtype", "step"), HALF_STEPS.items())
def test_a_16_bit_heads_gradient_is_within_one_rounding(rng, dtype, step, size):
    """In float16, slopes for a gradient of such a size would underflow or overflow."""
    tensors = layer(rng, 24, 16, 1003) | {"Label": np.arange(980, 1004) % 1003}
    problem = Conformance(opcli.ops.find(helpers.LCE)[0], Case("", tensors, {}), dtype).problem()
    problem = problem.holding({"Loss@GRAD": (rng.uniform(0.5, 1, (24, 1)) * size).astype("f4")})
    found = call(problem, True, problem.inputs(True))
    for name, expected in reference(problem, True).items():
        assert np.linalg.norm((found[name] - expected) / size) < step * np.linalg.norm(expected / size)
    if size == 1:
        assert_conforms(problem, True, found, rounds=True)


@pytest.mark.parametrize("pooltype", ["SQRT", "MAX"])
@pytest.mark.parametrize("memory", [None, "1M"])
def test_pieces_that_are_merged_in_a_tree(rng, pooltype, memory):
    lengths = [3, 40_000, 0, 129, 2304, 90_001, *rng.integers(0, 5000, 9), 2]
    tensors = {"X": rng.normal(size=(sum(lengths), 2)).round(1).astype("f4"), "X@LOD0": offsets(lengths)}
    found = opcli.run("sequence-pool", tensors, pooltype=pooltype, device="gpu", memory=memory)
    assert_close(found, opcli.run("sequence-pool", tensors, pooltype=pooltype), slack=10)


@pytest.mark.parametrize("height", [1, 32, 8191, 8192, 70_001])
def test_the_rows_of_a_sparse_gradient_are_found_on_the_card(rng, height):
    ids = np.concatenate([rng.integers(0, height, 700), np.arange(height)[-70:], [0, 0]])
    tensors = {"W": np.ones((height, 2), "f4"), "Ids": ids, "Ids@LOD0": np.array([0, 9, len(ids)])}
    options = {"grad": True, "grad_ones": True, "is_sparse": True}
    found = opcli.run("embedding-pool", on_card(tensors), device="gpu", **options)
    assert np.asarray(found["W@GRAD@ROWS"]).tolist() == sorted(set(ids))
    assert_close(found, opcli.run("embedding-pool", tensors, **options), slack=10)


@pytest.mark.parametrize("classes", [5, 132, 4100])
def test_metrics(rng, classes):
    head, logits = helpers.scored_head(rng, classes)
    for operator, tensors in (helpers.LCE, head), (helpers.SCE, {"Logits": logits, "Label": head["Label"]}):
        for given, memory in (on_card(tensors), None), (tensors, 900):
            results = opcli.run(operator, given, shift=False, metrics=True, device="gpu", memory=memory)
            helpers.assert_metrics(results, logits, head["Label"], 1e-5)


@pytest.mark.parametrize(("operator", "refusal"), list(refusal_runs("cuda")))
def test_refusals(operator, refusal):
    for tensors in (refusal.tensors, on_card(refusal.tensors)):
        helpers.assert_refused(operator, refusal._replace(tensors=tensors), device="gpu")


@pytest.mark.parametrize(
    "operator", [op for op in operators_on("cuda") if op.pools], ids=lambda operator: operator.name
)
@pytest.mark.parametrize("offsets", [[0, 5, 4, 0, 3, 3, 12], [3, 3, 3, 3, 3, 3, 3], [0, -9, 2**40, 2, 3, 4, 99]])
@pytest.mark.parametrize("pooltype", ["SUM", "MAX", "LAST"])
def test_bad_offsets_on_the_card_under_a_kept_plan(gpu, operator, offsets, pooltype):
    """The kernels then run before the host has heard of them, and must stay inside their arrays."""
    if gpu:
        gpu.machine.is_doomed = True
    case = cases_of(operator)[0]
    problem = Conformance(operator, Case("", case.tensors, {"pooltype": pooltype}), "float32").problem()
    name = f"{operator.inputs[0].name}@LOD0"
    bad = np.resize(offsets, len(problem.tensors[name]))
    for grad in (False, True):
        call(problem, grad, on_card(problem.inputs(grad)))
        with pytest.raises(opcli.InputError, match="LoD"):
            call(problem, grad, on_card(problem.inputs(grad) | {name: bad}))


@pytest.mark.parametrize(("path", "command", "group"), list(recorded_runs()))
def test_recorded_results(here, path, command, group):
    assert_recorded(run(*command, "--device", "gpu"), path, group)


@pytest.mark.parametrize("operator", [op.name for op in operators_on("cuda") if op.differentiated])
def test_grad_check(here, operator):
    """Finite differences change a table in place between calls, so a stale copy on the card would fail them."""
    each = Conformance(found := opcli.ops.find(operator)[0], cases_of(found)[0], "float64")
    np.savez("in.npz", **each.problem().tensors, **each.case.attrs)
    assert cli("grad-check", operator, "in.npz", "--device", "gpu", "--json").json["passed"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_pattern_is_read_exactly(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(arithmetic_dtype(dtype)).reshape(-1, 128)
    out = opcli.run("sequence-pool", {"X": x, "X@LOD0": np.arange(len(x) + 1)}, pooltype="FIRST", device="gpu")["Out"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out, x.astype(np.float32))


@needs_card
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LARGE)
def test_large_jobs(name, dtype):
    problem = large(name, dtype)
    for grad in directions(problem.operator):
        expected = reference(problem, grad)
        for tensors, memory in ((problem.inputs(grad), "1M"), (on_card(problem.inputs(grad)), None)):
            found = call(problem, grad, tensors, memory=memory)
            if grad and problem.operator.heads and dtype == "bfloat16":
                assert_conforms(problem, grad, found, rounds=True)
            else:
                assert_close(found, expected, slack=4)


@needs_card
@pytest.mark.parametrize("operator", operators_on("cuda"), ids=lambda operator: operator.name)
def test_random_cases(operator):
    helpers.assert_random_cases_conform(operator, device="gpu")


@needs_card
def test_positions_beyond_32_bits():
    torch = pytest.importorskip("torch")
    x = torch.ones((2**22 + 8, 1024), dtype=torch.float16, device="cuda")
    x[-1] = 5
    tensors = {"X": x, "X@LOD0": np.array([0, 2**22, 2**22 + 8])}
    np.testing.assert_array_equal(
        np.asarray(opcli.run("sequence-pool", tensors, pooltype="SUM", device="gpu")["Out"])[:, 7], [2**22, 12]
    )
    labels = torch.zeros(len(x), dtype=torch.int64, device="cuda")
    loss = np.asarray(opcli.run("softmax-cross-entropy", {"Logits": x, "Label": labels}, device="gpu")["Loss"])
    np.testing.assert_allclose(loss, np.log(1024), 1e-6)


@needs_card
@pytest.mark.parametrize("name", ["default-tree", "bags-max-sparse", "head-many-rows", "softmax-documents"])
def test_pytorch_tensors_on_a_launcher_on_their_own(name):
    torch = pytest.importorskip("torch")
    from opcli.checks.problem import dense
    from opcli.torch import run as run_in_torch

    problem = large(name)
    operator, expected = problem.operator, reference(problem, True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            tensors = {key: torch.as_tensor(value, device="cuda") for key, value in problem.tensors.items()}
            dy, leaves = (
                tensors.pop(operator.incoming.name),
                [t.name for t in operator.inputs if t.grad and t.name in tensors],
            )
            torch.cuda._sleep(20_000_000)  # the inputs are not ready when the call begins
            tensors |= {key: (tensors[key] * 1).requires_grad_() for key in leaves}
            run_in_torch(operator.name, tensors, **problem.attrs)[operator.differentiated].backward(dy)
            actual = {key: tensors[key].grad.to_dense().cpu().numpy() for key in leaves}
            assert_close(actual, {key: dense(expected, f"{key}@GRAD") for key in leaves}, slack=4)
