"""The registered operators: their shapes, and compiled, exported, traced and transformed programs."""

import io

import pytest
from helpers import LCE, SCE, operators_on
from with_torch import F, as_tensors, bridge, gradients, torch

import opcli
from opcli.checks.conformance import Conformance, cases_of, is_small

compile_counter = pytest.importorskip("torch._dynamo.testing").CompileCounterWithBackend
make_fx = torch.fx.experimental.proxy_tensor.make_fx
run = bridge.run
W = torch.randn(50, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes each call of a registered operator, with its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args, keywords=None):
        results = function(*args, **keywords or {})
        if function.namespace == "opcli":
            self.seen.append((function, args, keywords or {}, results))
        return results


def calls_of(operator, case, dtype="float32"):
    """Those of a forward and a backward pass, which must give what an eager call does."""
    problem = Conformance(operator, case, dtype).problem()
    tensors = as_tensors(problem.inputs(False))
    leaves = [tensors[t.name].requires_grad_() for t in operator.inputs if t.grad and t.name in tensors]

    def step():
        results = run(
            operator.name, tensors, **problem.attrs | ({"is_sparse": False} if "is_sparse" in case.attrs else {})
        )
        return results, gradients(results[operator.differentiated].nansum(), *leaves) if leaves else ()

    with Calls() as calls:
        dispatched = step()
    torch.testing.assert_close(dispatched, step(), rtol=0, atol=0, equal_nan=True)
    assert len(calls.seen) == (2 if leaves else 1)
    return calls.seen


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
def test_every_case_has_the_shapes_that_a_graph_expects(operator):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    for case in filter(is_small, cases_of(operator)):
        for function, (tensors, *rest), keywords, real in calls_of(operator, case):
            with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
                fake = function([mode.from_tensor(each) for each in tensors], *rest, **keywords)
            for name, promised, given in zip(rest[1], fake, real, strict=True):
                sizes = [
                    size if type(size) is int else found
                    for size, found in zip(promised.shape, given.shape, strict=True)
                ]
                assert (sizes, promised.dtype) == (list(given.shape), given.dtype), (case.name, name)


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
def test_opcheck(operator):
    for function, (tensors, names, results, *rest), keywords, _ in calls_of(operator, cases_of(operator)[0]):
        is_forward = not any(name.endswith("@GRAD") for name in results)
        leaves = [each.detach().requires_grad_(each.requires_grad and is_forward) for each in tensors]
        assert set(torch.library.opcheck(function, (leaves, names, results, *rest), keywords).values()) == {"SUCCESS"}


def batch(steps, size=3):
    return torch.randn(size, steps, 8, requires_grad=True), torch.randint(50, (size, steps))


def head(x, y):
    return run(LCE, {"X": x, "W": W, "Label": y}, shift=True, reduction="mean")["Loss"]


def everything(x, y):
    rows = {"X": x, "W": W, "Label": y}
    ragged = {"last_hidden_state": x.flatten(0, 1), "offsets": torch.arange(len(x) + 1) * x.shape[1]}
    return (
        head(x, y)
        + run(SCE, {"Logits": (x @ x.mT), "Label": y % x.shape[1]}, shift=False)["SequenceLoss"].square().sum()
        + run("sampled-softmax-loss", rows, shift=True, num_samples=5, reduction="sum")["Loss"]
        + run("hsigmoid", rows, shift=False, num_classes=len(W) + 1)["Out"].sum()
        + (run("embedding-pool", {"Ids": y, "W": W}, pooltype="MAX")["Out"] * run("sequence-pool", ragged)["Out"]).sum()
    )


def test_one_compiled_graph_serves_every_size():
    compiled = torch.compile(
        everything, backend=(counter := compile_counter("aot_eager")), fullgraph=True, dynamic=True
    )
    for data in batch(6), batch(7, 5), batch(11, 2):
        torch.testing.assert_close(*(gradients(each(*data), data[0], W) for each in (compiled, everything)))
    assert counter.frame_count == 1
    with pytest.raises(opcli.InputError, match=r"Label\[0, 1, 0\] is 50"):
        compiled(data[0], torch.full_like(data[1], 50))


def test_inductor_in_bfloat16():
    def loss(x, y):
        return run(SCE, {"Logits": x, "Label": y}, shift=True)["Loss"]

    compiled = torch.compile(loss, fullgraph=True)
    x, y = batch(6)
    x, y, dy = x.bfloat16(), y % 8, torch.randn(3, 6, 1)
    torch.testing.assert_close(*(torch.autograd.grad(each(x, y), x, dy) for each in (compiled, loss)), rtol=0, atol=0)


def test_a_seed_that_changes_compiles_nothing_anew():
    def samples(logits, seed):
        return run("sample-logits", {"Logits": logits, "Labels": [[1], [2]]}, num_samples=5, seed=seed)["Samples"]

    compiled = torch.compile(samples, backend=(counter := compile_counter("aot_eager")), fullgraph=True)
    for seed in *range(2, 8), torch.tensor(8), torch.tensor(9):
        assert torch.equal(compiled(W.detach()[:2], seed), samples(W.detach()[:2], int(seed)))
    assert counter.frame_count == 3


@pytest.mark.parametrize("is_whole", [True, False])
def test_sizes_that_only_the_data_tells(is_whole):
    def loss(x, y, positions):
        packed = {"X": x, "position_ids": positions}
        results = run(LCE, packed | {"W": W, "Label": y}, shift=True, reduction="mean")
        return (
            results["Loss"]
            + results["SequenceLoss"].square().sum()
            + run(LCE, packed | {"W": W, "Label": y}, shift=True, outputs="Loss")["Loss"].sum()
            + run("sequence-pool", packed | {"Mask": y >= 0}, pooltype="MAX")["Out"].square().sum()
            + run(LCE, {"X": x[y > 9], "W": W, "Label": y[y > 9]}, reduction="mean")["Loss"]
        )

    x, y = batch(6, 2)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=is_whole):
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=is_whole)
        for positions in torch.arange(6).repeat(2, 1), torch.arange(12).view(2, 6) % 4:
            torch.testing.assert_close(*(gradients(each(x, y, positions), x, W) for each in (compiled, loss)))


def test_a_graph_may_return_a_metric_but_not_differentiate_it():
    def results(x, y):
        return run(LCE, {"X": x, "W": W, "Label": y}, shift=False, metrics=True)

    compiled = torch.compile(results, backend="aot_eager", fullgraph=True)
    x, y = batch(6)
    torch.testing.assert_close(*(gradients(each(x, y)["Loss"].sum(), x) for each in (compiled, results)))
    with pytest.raises(RuntimeError, match="no gradient for its result Entropy"):
        gradients(compiled(x, y)["Entropy"].sum(), x)


def test_a_sparse_gradient_runs_outside_the_graph_or_says_why_not():
    def step(y):
        return torch.autograd.grad(run("embedding-pool", {"Ids": y, "W": W}, is_sparse=True)["Out"].square().sum(), W)

    y = batch(6)[1]
    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(y), step(y))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="cannot carry a sparse gradient"):
        torch.compile(step, backend="aot_eager", fullgraph=True)(y)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = bridge.LinearCrossEntropy(8, 50, shift=True)

    def forward(self, x, y):
        return self.head(x, y)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_trained(strict):
    model = Model()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")}
    x, y = batch(6)
    program = torch.export.export(model, (x.detach(), y), dynamic_shapes=(sizes, sizes), strict=strict)
    assert "@GRAD" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    x, y = batch(9, 4)
    torch.testing.assert_close(*(gradients(each(x, y), x) for each in (torch.export.load(file).module(), model)))


@pytest.mark.parametrize("settings", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}])
def test_a_traced_graph_holds_no_result(settings):
    def loss(x, y):
        return run(SCE, {"Logits": x, "Label": y % 8}, shift=True, reduction="mean")["Loss"]

    first, second = ((x.detach(), y) for x, y in (batch(6), batch(6)))
    for function in [loss] if "pre_dispatch" in settings else [loss, torch.func.grad(loss)]:
        torch.testing.assert_close(make_fx(function, **settings)(*first)(*second), function(*second))


def test_a_backward_pass_that_is_traced_alone():
    x, y = batch(6)
    loss = run(SCE, {"Logits": x, "Label": y % 8}, shift=False)["Loss"]

    def backward(dy):
        return torch.autograd.grad(loss, x, dy, retain_graph=True)

    first, second = torch.randn(2, 3, 6, 1)
    torch.testing.assert_close(make_fx(backward)(first)(second), backward(second))


@pytest.mark.filterwarnings("ignore")
def test_the_old_tracer_holds_none_either():
    first, second = ((x.detach(), y) for x, y in (batch(6), batch(6)))
    with torch.no_grad():
        model = Model()
        torch.testing.assert_close(torch.jit.trace(model, first)(*second), model(*second))


def test_the_transforms_of_torch_func():
    x, y = batch(6)
    weight = W.detach()

    def ours(w, x, y):
        return run(LCE, {"X": x, "W": w, "Label": y}, reduction="mean")["Loss"]

    def theirs(w, x, y):
        return F.cross_entropy(x @ w.T, y)

    func = torch.func
    for transform in (
        lambda f: func.grad(f, (0, 1))(weight, x[0], y[0]),
        lambda f: func.vmap(func.grad(f), (None, 0, 0))(weight, x, y),
        lambda f: func.grad(lambda w: func.vmap(f, (None, 0, 0))(w, x, y).sum())(weight),
        lambda f: func.jacrev(f, 1)(weight, x[0], y[0]),
        lambda f: torch.compile(func.grad(f), backend="aot_eager", fullgraph=True)(weight, x[0].detach(), y[0]),
    ):
        torch.testing.assert_close(transform(ours), transform(theirs))
    with pytest.raises(RuntimeError, match="no second derivative"):
        func.grad(lambda w: func.grad(ours)(w, x[0], y[0]).square().sum())(weight)


def test_meta_tensors_and_settings_that_a_graph_cannot_know():
    x, y = (each.to("meta") for each in batch(6))
    assert run(SCE, {"Logits": x, "Label": y, "shift": True})["Loss"].shape == (3, 6, 1)
    with pytest.raises(opcli.InputError, match="shifted already"):
        run(SCE, {"Logits": x, "Label": y})
    with pytest.raises(opcli.InputError, match="graph does not know"):
        run(SCE, {"Logits": x, "Label": y, "shift": torch.tensor(True)})


def test_a_tensor_that_outlives_its_transform_keeps_its_gradient():
    x = torch.randn(3, 4, requires_grad=True)
    kept = []
    torch.func.grad(lambda y: kept.append(x * y) or y)(torch.tensor(2.0))
    loss = run(SCE, {"Logits": kept[0], "Label": torch.arange(3)})["Loss"].sum()
    expected = F.cross_entropy(2 * x, torch.arange(3), reduction="sum")
    torch.testing.assert_close(gradients(loss, x), gradients(expected, x))
