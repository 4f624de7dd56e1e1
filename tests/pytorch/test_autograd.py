"""`opcli.torch.run` under autograd."""

import numpy as np
import pytest
from helpers import LCE, SCE, assert_close, operators_on
from with_torch import F, as_tensors, bridge, gradients, torch

import opcli
from opcli.checks.conformance import Conformance, cases_of
from opcli.checks.problem import dense
from opcli.checks.reference import reference
from opcli.engine.call import Caller
from opcli.kernels.launch import Threads

CASES = [
    Conformance(op, case, "float64")
    for op in operators_on("cpu")
    for case in cases_of(op)
    if op.differentiated and any(words in case.name for words in ("plain", "sparse", "max-empty", "derived", "weights"))
]


def tree(dtype=torch.float32):
    x, w = (
        torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype).requires_grad_()
        for shape in ((6, 4), (9, 4))
    )
    return {"X": x, "W": w, "Label": torch.arange(6)}


@pytest.mark.parametrize("each", CASES, ids=lambda each: f"{each.operator.name}:{each.case.name}")
def test_results_and_gradients(each):
    problem, operator = each.problem(), each.operator
    tensors = as_tensors(problem.inputs(False))
    leaves = {
        t.name + "@GRAD": tensors[t.name].requires_grad_() for t in operator.inputs if t.grad and t.name in tensors
    }
    results = bridge.run(operator.name, tensors, **problem.attrs)
    assert_close({name: value.detach().numpy() for name, value in results.items()}, reference(problem, False), slack=10)
    results[operator.differentiated].backward(torch.from_numpy(problem.tensors[operator.incoming.name]))
    expected = reference(problem, True)
    assert_close(
        {name: leaf.grad.to_dense().numpy() for name, leaf in leaves.items()},
        {name: dense(expected, name) for name in leaves},
        slack=10,
    )
    assert not problem.attrs.get("is_sparse") or leaves["W@GRAD"].grad.is_sparse


@pytest.mark.parametrize("padded", [False, True])
def test_each_sequences_loss_can_be_differentiated(padded):
    logits, labels = torch.randn(6, 5, dtype=torch.float64, requires_grad=True), torch.tensor([1, 2, -100, 0, 4, 4])
    tensors = (
        {"logits": logits.view(2, 3, 5), "labels": labels.view(2, 3)}
        if padded
        else {"logits": logits, "labels": labels, "lod": [0, 3, 6]}
    )
    sums = bridge.run("softmax-cross-entropy", tensors, shift=False)["SequenceLoss"][:, 0]
    theirs = torch.nn.functional.cross_entropy(logits, labels, reduction="none").view(2, 3).sum(1)
    torch.testing.assert_close(*(torch.autograd.grad((each**2).sum(), logits) for each in (sums, theirs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_no_tensor_is_copied_and_no_needless_gradient_computed(dtype, monkeypatch):
    tensors, calls, evaluate = tree(dtype), [], Caller.__call__
    tensors["W"].requires_grad_(False)
    monkeypatch.setattr(Caller, "__call__", lambda *args: calls.append((args[1], evaluate(*args))) or calls[-1][1])
    bridge.run("hsigmoid", tensors, num_classes=10)["Out"].sum().backward()
    assert all(given[name].ctypes.data == tensors[name].data_ptr() for given, _ in calls for name in tensors)
    assert list(calls[1][1]) == ["X@GRAD"] and tensors["X"].grad.dtype == dtype


def test_sparse_adam_learns():
    tensors, losses = tree(), []
    optimiser = torch.optim.SparseAdam([tensors["W"]], 0.1)
    for _ in range(30):
        optimiser.zero_grad()
        losses.append(bridge.run("hsigmoid", tensors, num_classes=10, is_sparse=True)["Out"].mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 3


def test_a_change_between_the_passes_is_an_error():
    loss = bridge.run("hsigmoid", tensors := tree(), num_classes=10)["Out"].sum()
    tensors["Label"][0] = 3
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_second_derivative_is_refused():
    loss = bridge.run("hsigmoid", tensors := tree(), num_classes=10)["Out"].sum()
    (slope,) = torch.autograd.grad(loss, tensors["X"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (loss + slope.square().sum()).backward()


def test_a_gradient_that_does_not_exist_is_not_silently_zero():
    tensors = {"Logits": torch.zeros(2, 3), "Label": torch.full((2, 3), 1 / 3, requires_grad=True)}
    with pytest.raises(opcli.InputError, match="Label requires a gradient"):
        bridge.run("softmax-cross-entropy", tensors, soft_label=True)


def test_strided_tensors():
    x = torch.arange(12.0).view(3, 4).requires_grad_()
    bridge.run("sequence-pool", {"X": x.T, "lengths": torch.tensor([1, 3])})["Out"].sum().backward()
    np.testing.assert_allclose(x.grad, [[1, 1 / 3, 1 / 3, 1 / 3]] * 3)


def test_chosen_outputs_keep_their_gradients():
    found = []
    for outputs in (None, ["SequenceLoss"]):
        tensors = tree() | {"lod": [0, 2, 6]}
        results = bridge.run("hsigmoid", tensors, num_classes=10, outputs=outputs)
        results["SequenceLoss"].sum().backward()
        found.append(tensors["W"].grad)
    assert list(results) == ["SequenceLoss"] and found[0].any() and torch.equal(*found)


def test_packed_documents_a_norm_and_a_divergence_under_autograd():
    x, target = torch.randn(2, 1, 5, 4, dtype=torch.float64)
    packed = {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])}

    def results(x):
        sums = opcli.torch.run("kl-divergence", {"Logits": x, "TargetLogits": target, **packed})["SequenceLoss"]
        return sums, opcli.torch.run("sequence-pool", {"X": x, **packed}, normalize=True)["Out"]

    assert torch.autograd.gradcheck(results, x.requires_grad_())


def test_a_gradient_goes_to_the_tensor_that_was_bound():
    h = torch.ones(2, 3, 4, requires_grad=True)
    with pytest.warns(opcli.UnusedWarning, match="last_hidden_state"):
        out = bridge.run(
            "sequence-pool", {"X": 2 * h, "last_hidden_state": h, "Mask": torch.ones(2, 3)}, pooltype="SUM"
        )
    assert gradients(out["Out"].sum(), h)[1].unique().tolist() == [2]


def test_stored_results_of_another_step_do_not_reach_the_gradient():
    x = torch.tensor([[1.0], [2.0]], requires_grad=True)
    stale = {"X": x, "lod": [0, 2], "max_index": torch.tensor([[0]]), "Out_grad": torch.tensor([[7.0]])}
    with pytest.warns(opcli.UnusedWarning):
        out = bridge.run("sequence-pool", stale, pooltype="MAX", outputs="Out")["Out"]
    assert gradients(out.sum(), x)[1].tolist() == [[0], [1]]


@pytest.mark.parametrize("among_the_tensors", [False, True])
def test_a_learnt_setting_is_not_silently_constant(among_the_tensors):
    scale = {"logit_scale": torch.tensor(2.0, requires_grad=True)}
    with pytest.raises(opcli.InputError, match="logit_scale requires a gradient"):
        bridge.run(LCE, tree() | scale) if among_the_tensors else bridge.run(LCE, tree(), **scale)


def test_a_term_in_a_metric_is_not_lost():
    results = bridge.run(LCE, tree(), metrics=True)
    (results["Loss"] + results["Entropy"].detach()).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="no gradient for its result LogSumExp"):
        (results["Loss"] + results["LogSumExp"].square()).sum().backward()


def test_forward_mode_is_refused():
    tensors = tree()
    x = tensors["X"].detach()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        bridge.run(LCE, {"X": torch.autograd.forward_ad.make_dual(x, x), "W": x, "Label": torch.arange(6)})
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: bridge.run(LCE, tensors | {"X": x})["Loss"], (x,), (x,))


LOSSES = [each for each in CASES if each.operator.loss and each.case.name.endswith(("plain", "padded-shifted"))] + [
    Conformance(op, cases_of(op)[0], "float64") for op in operators_on("cpu") if op.loss
]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("each", LOSSES, ids=lambda each: f"{each.operator.name}:{each.case.name}")
def test_a_reduction_is_over_the_rows_that_count(each, reduction):
    problem, loss = each.problem(), each.operator.loss
    tensors = as_tensors(problem.inputs(False))
    leaves = [tensors[t.name].requires_grad_() for t in each.operator.inputs if t.grad and t.name in tensors]
    by_row = bridge.run(each.operator.name, tensors, **problem.attrs)
    rows = by_row["SequenceRows"].sum() if "SequenceRows" in by_row else len(by_row[loss])
    reduced = bridge.run(each.operator.name, tensors, reduction=reduction, **problem.attrs)
    assert reduced.keys() == by_row.keys() and reduced[loss].shape == ()
    expected = by_row[loss].sum() / (rows if reduction == "mean" else 1)
    torch.testing.assert_close(gradients(3 * reduced[loss], *leaves), gradients(3 * expected, *leaves))


@pytest.mark.parametrize("operator", [LCE, SCE])
def test_the_mean_of_no_rows_is_as_in_pytorch(operator):
    x, w, _ = tree().values()
    labels = torch.full((6,), -100)
    tensors = {"X": x, "W": w} if operator == LCE else {"Logits": x @ w.T}
    ours = bridge.run(operator, tensors | {"Label": labels}, reduction="mean")["Loss"]
    theirs = F.cross_entropy(x @ w.T, labels)
    torch.testing.assert_close(gradients(ours, x, w), gradients(theirs, x, w), equal_nan=True)


@pytest.mark.parametrize(("width", "panel"), [(4, 1 << 23), (256, 4096)])
def test_a_step_takes_three_products_and_its_backward_pass_can_be_repeated(width, panel, monkeypatch):
    x, w = (torch.randn(rows, width).div(4).requires_grad_() for rows in (300, 700))
    bias, labels = torch.randn(700, requires_grad=True), torch.randint(700, (300,))
    work, multiply = [], Threads.matmul
    monkeypatch.setattr(Threads, "panel_bytes", panel)
    monkeypatch.setattr(
        Threads, "matmul", lambda *a, **k: work.append((a[1].size * a[2].size * a[3].size) ** 0.5) or multiply(*a, **k)
    )
    tensors = {"X": x, "W": w, "Bias": bias, "Label": labels}
    loss = bridge.run(LCE, tensors, reduction="mean", softcap=5.0, label_smoothing=0.1)["Loss"]
    theirs = F.cross_entropy(5 * torch.tanh((x @ w.T + bias) / 5), labels, label_smoothing=0.1)
    for factor, again in ((2, True), (1, True), (-3, False)):
        found = (torch.autograd.grad(factor * each, (x, w, bias), retain_graph=again) for each in (loss, theirs))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-7)
    assert round(sum(work)) == 300 * 700 * (3 * width + 1)


def test_a_reduced_loss_beside_its_sequences_and_its_second_derivative():
    x, w, labels = tree(torch.float64).values()
    results = bridge.run(LCE, {"X": x, "W": w, "Label": labels, "lod": [0, 2, 6]}, reduction="sum")
    by_row = F.cross_entropy(x @ w.T, labels, reduction="none")
    ours, theirs = results["Loss"] + results["SequenceLoss"][0, 0], by_row.sum() + by_row[:2].sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, w), retain_graph=True) for each in (ours, theirs)))
    (slope,) = torch.autograd.grad(results["Loss"], x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (results["Loss"] + slope.square().sum()).backward()


def test_a_gradient_that_needs_no_scaling_is_a_plain_tensor():
    tensors = tree()
    assert not gradients(bridge.run(LCE, tensors, reduction="sum")["Loss"], tensors["W"])[1].requires_grad


def test_reductions_that_mean_nothing_are_refused():
    with pytest.raises(opcli.InputError, match="must be 'none', 'mean' or 'sum'"):
        bridge.run(LCE, tree(), reduction="avg")
    with pytest.raises(opcli.InputError, match="no loss"):
        bridge.run("sequence-pool", {"X": torch.ones(2), "lod": [0, 2]}, reduction="sum")


def test_checkpointing_and_autocast():
    from torch.utils.checkpoint import checkpoint

    x, w, labels = tree().values()

    def loss(x):
        return bridge.run(LCE, {"X": x.tanh(), "W": w, "Label": labels}, reduction="mean")["Loss"]

    expected = gradients(F.cross_entropy(x.tanh() @ w.T, labels), x, w)
    with torch.autocast("cpu"):
        torch.testing.assert_close(gradients(checkpoint(loss, x, use_reentrant=False), x, w), expected)
