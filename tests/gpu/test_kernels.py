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
from inputs import LARGE, large
from ptx.runner import ORDERS, Runner
from ptx.stubs import installed

import opcli
from opcli.checks.conformance import Conformance, cases_of, directions, is_small
from opcli.checks.reference import reference
from opcli.host import arithmetic_dtype
from opcli.kernels.gpu.card import DeviceArray, open_card
from opcli.kernels.gpu.launch import launcher_on
from opcli.ops.tensors import Role

ON_CARD = os.environ.get("OPCLI_TEST_GPU") == "card"
needs_card = pytest.mark.skipif(not ON_CARD, reason="it is too large for the PTX runner, or needs PyTorch on a card")


@pytest.fixture(autouse=True)
def gpu(request):
    """Each test gets one of the orders of the streams, and of the threads."""
    if ON_CARD:
        yield None
        return
    pytest.importorskip("numba_cuda")
    choice = zlib.crc32(request.node.name.encode())
    with installed(Runner(ORDERS[choice % 3], choice & 4 > 0)) as runner:
        yield runner


def on_card(tensors):
    card = open_card()
    with card.driver:
        return {name: launcher_on(card, card.kernels).put(np.asarray(value)) for name, value in tensors.items()}


call = partial(helpers.call, device="gpu")


def is_worth_compiling(each):
    """Each type needs kernels of its own, so the runner takes the types other than float32 on one case only."""
    return ON_CARD or each.dtype in ("", "float32") or each.case.name == cases_of(each.operator)[0].name


@pytest.mark.parametrize("each", list(conformance_runs("cuda", is_worth_compiling)))
def test_cases(each):
    """From the host; then on the card, the second time with a kept plan; then a few rows at a time."""
    problem = each.problem()
    for grad in directions(each.operator):
        tensors = problem.inputs(grad)
        assert_conforms(problem, grad, first := call(problem, grad, tensors))
        others = [call(problem, grad, on_card(tensors)) for _ in range(2)]
        assert all(type(value) is DeviceArray for value in others[-1].values() if value.shape)
        for results in others + ([call(problem, grad, tensors, memory=900)] if is_small(each.case) else []):
            assert_close(results, first, slack=10)


@pytest.mark.parametrize("operator", [op for op in operators_on("cuda") if op.differentiated], ids=lambda op: op.name)
def test_gradient_in_16_bits(operator):
    dtype = "float16" if operator.pools else "bfloat16"
    if ON_CARD and any(each.role is Role.TABLE for each in operator.inputs):
        pytest.skip("a card adds a table's terms in another order each time")
    helpers.assert_narrow_gradients(Conformance(operator, cases_of(operator)[0], dtype).problem(), "gpu")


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
def test_bad_offsets_on_the_card_under_a_kept_plan(gpu, operator, offsets):
    """The kernels then run before the host has heard of them, and must stay inside their arrays."""
    if gpu:
        gpu.machine.allows_races = True  # sequences that overlap write the same rows of a result that is dropped
    problem = Conformance(operator, cases_of(operator)[0], "float32").problem()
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
            assert_close(call(problem, grad, tensors, memory=memory), expected, slack=4)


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
