"""`opcli.torch.run` under autograd."""

import os

import numpy as np
import pytest
from helpers import assert_close, operators_on

import opcli
from opcli.checks.conformance import Conformance, cases_of
from opcli.checks.problem import dense
from opcli.checks.reference import reference
from opcli.engine.call import Caller

torch = __import__("torch") if os.environ.get("CI") else pytest.importorskip("torch")
bridge = __import__("opcli.torch").torch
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
    tensors = {name: torch.from_numpy(value) for name, value in problem.inputs(False).items()}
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
    gradients = []
    for outputs in (None, ["SequenceLoss"]):
        tensors = tree() | {"lod": [0, 2, 6]}
        results = bridge.run("hsigmoid", tensors, num_classes=10, outputs=outputs)
        results["SequenceLoss"].sum().backward()
        gradients.append(tensors["W"].grad)
    assert list(results) == ["SequenceLoss"] and gradients[0].any() and torch.equal(*gradients)


def test_packed_documents_a_norm_and_a_divergence_under_autograd():
    x, target = torch.randn(2, 1, 5, 4, dtype=torch.float64)
    packed = {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])}

    def results(x):
        sums = opcli.torch.run("kl-divergence", {"Logits": x, "TargetLogits": target, **packed})["SequenceLoss"]
        return sums, opcli.torch.run("sequence-pool", {"X": x, **packed}, normalize=True)["Out"]

    assert torch.autograd.gradcheck(results, x.requires_grad_())
