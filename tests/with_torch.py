"""PyTorch for the tests that need it. Without it they are skipped, except in CI."""

import importlib
import os

import pytest

torch = importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
F = torch.nn.functional
bridge = importlib.import_module("opcli.torch")


def as_tensors(arrays):
    return {name: bridge.call.as_tensor(value.copy()) for name, value in arrays.items()}


def gradients(loss, *leaves):
    """The loss, and then its dense gradient for each leaf."""
    return loss, *(each.to_dense() for each in torch.autograd.grad(loss, leaves))
