"""The modules that own their weights."""

import subprocess
import sys

import pytest
from helpers import environment
from with_torch import F, bridge, gradients, torch

import opcli

ON_EACH_RANK = """
import sys, torch, opcli.torch
from torch.nn.parallel import DistributedDataParallel
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore("store", 2), rank=rank, world_size=2)
torch.manual_seed(0)
x, labels = torch.randn(2, 6, 4), torch.randint(9, (2, 6))
for module in (
    opcli.torch.LinearCrossEntropy(4, 9),
    opcli.torch.SampledSoftmax(4, 9, 3, seed=1),
    opcli.torch.HierarchicalSigmoid(4, 9, counts=range(9)),
    opcli.torch.HierarchicalSigmoid(4, 9, is_sparse=True),
):
    expected = torch.autograd.grad(module(x.flatten(0, 1), labels.flatten()), list(module.parameters()))
    shared = DistributedDataParallel(module)
    for _ in range(2):
        shared.zero_grad()
        shared(x[rank], labels[rank]).backward()
    for parameter, gradient in zip(module.parameters(), expected):
        torch.testing.assert_close(parameter.grad.to_dense(), gradient.to_dense())
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def data():
    torch.manual_seed(0)
    return torch.randn(2, 5, 4, requires_grad=True), torch.randint(9, (2, 5))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_linear_cross_entropy_is_a_linear_layer_and_its_loss(data, reduction):
    x, labels = data
    module = bridge.LinearCrossEntropy(4, 9, reduction=reduction, shift=False, label_smoothing=0.1)
    (linear := torch.nn.Linear(4, 9)).load_state_dict(module.state_dict())
    ours = module(x, labels, labels > 2)
    theirs = F.cross_entropy(linear(x).mT, labels.where(labels > 2, -100), reduction=reduction, label_smoothing=0.1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        gradients(ours.sum(), x, *module.parameters()), gradients(theirs.sum(), x, *linear.parameters())
    )


def test_sampled_softmax_draws_anew_and_is_exact_in_evaluation(data):
    x, labels = data
    module = bridge.SampledSoftmax(4, 9, 3, shift=False)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    losses = []
    for each in module, compiled:
        torch.manual_seed(1)
        losses.append([each(x, labels).item() for _ in range(5)])
    assert losses[0] == losses[1] and len(set(losses[0])) > 1
    exact = F.cross_entropy(F.linear(x, module.weight, module.bias).mT, labels)
    torch.testing.assert_close(module.eval()(x, labels), exact)


@pytest.mark.parametrize("counts", [None, [5, 1, 1, 9, 2, 3, 1, 1, 4]])
def test_hierarchical_sigmoid_predicts_what_its_loss_prefers(data, counts):
    x, _ = data
    module = bridge.HierarchicalSigmoid(4, 9, counts=counts, reduction="none", shift=False)
    logs = -torch.stack([module(x, torch.full((2, 5), label)) for label in range(9)], -1).detach()
    torch.testing.assert_close(logs.exp().sum(-1), torch.ones(2, 5))
    torch.testing.assert_close(module.predict(x, 3), tuple(logs.topk(3)))
    assert ("path_table" in module.state_dict()) == bool(counts)


def test_counts_must_cover_the_classes():
    with pytest.raises(opcli.InputError, match="length of any counts"):
        bridge.HierarchicalSigmoid(4, 9, counts=[1, 2])


def test_two_processes_average_their_gradients(here):
    settings = {"env": environment(GLOO_SOCKET_IFNAME="lo"), "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", ON_EACH_RANK, str(rank)], **settings) for rank in (0, 1)]
    for process in ranks:
        errors = process.communicate(timeout=120)[1]
        assert process.returncode == 0, errors
