"""opcli's operators on PyTorch tensors: on their device, under autograd, and in compiled and exported graphs.

loss = opcli.torch.run("linear-cross-entropy", {"X": x, "W": w, "Label": labels}, reduction="mean")["Loss"]
loss.backward()
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("opcli.torch needs PyTorch: install opcli with the extra [torch]")

from opcli.torch import library
from opcli.torch.functional import run
from opcli.torch.modules import HierarchicalSigmoid, LinearCrossEntropy, SampledSoftmax

__all__ = ["HierarchicalSigmoid", "LinearCrossEntropy", "SampledSoftmax", "run"]

library.register()
