"""The layers that PyTorch lacks, as modules that own their weights. Each returns its loss."""

import math
from typing import Any

import torch

from opcli.errors import InputError
from opcli.ops.declare import SPARSE
from opcli.torch.functional import run


class _Head(torch.nn.Module):
    """A weight and a bias with a row for each class or node, initialised as in `torch.nn.Linear`."""

    def __init__(
        self,
        in_features: int,
        rows: int,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        **attributes: Any,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.reduction = reduction
        self.attributes = attributes
        self._hold(torch.nn.Parameter(torch.empty(rows, in_features, device=device, dtype=dtype)))
        self.bias = torch.nn.Parameter(torch.empty(rows, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def _hold(self, weight: torch.nn.Parameter) -> None:
        self.weight = weight

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        settings = {"in_features": self.in_features, "bias": self.bias is not None, "reduction": self.reduction}
        return ", ".join(f"{name}={value!r}" for name, value in (settings | self.attributes).items())

    def _loss(self, operator: str, output: str, tensors: dict[str, Any], attributes: dict[str, Any]) -> torch.Tensor:
        tensors = {"W": self.weight, "Bias": self.bias, **tensors}
        loss = run(operator, tensors, outputs=output, reduction=self.reduction, **attributes)[output]
        return loss.squeeze(-1) if self.reduction == "none" else loss


class _SparseHead(_Head):
    """Its weight lies in an embedding, `table`: DistributedDataParallel takes a sparse gradient of no other module."""

    def _hold(self, weight: torch.nn.Parameter) -> None:
        is_sparse = bool(self.attributes.get(SPARSE.name))
        self.table = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=is_sparse)

    @property
    def weight(self) -> torch.nn.Parameter:
        return self.table.weight


class LinearCrossEntropy(_Head):
    """`torch.nn.Linear` and then cross-entropy, without the logits. Keywords are linear-cross-entropy's attributes."""

    def __init__(self, in_features: int, num_classes: int, bias: bool = True, **keywords: Any) -> None:
        super().__init__(in_features, num_classes, bias, **keywords)

    def forward(self, x: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self._loss("linear-cross-entropy", "Loss", {"X": x, "Label": labels, "Mask": mask}, self.attributes)


class SampledSoftmax(_SparseHead):
    """sampled-softmax-loss in training, and the exact loss in evaluation. Keywords are that operator's attributes.

    The classes must be numbered from the most frequent on. Without a `seed`, each step draws one from PyTorch.
    """

    def __init__(
        self, in_features: int, num_classes: int, num_samples: int, bias: bool = True, **keywords: Any
    ) -> None:
        super().__init__(in_features, num_classes, bias, num_samples=num_samples, **keywords)

    def forward(self, x: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        tensors = {"X": x, "Label": labels, "Mask": mask}
        if not self.training:
            shared = {name: value for name, value in self.attributes.items() if name in ("shift", "ignore_index")}
            return self._loss("linear-cross-entropy", "Loss", tensors, shared)
        drawn = {} if "seed" in self.attributes else {"seed": torch.randint(2**31, (), device="cpu")}
        return self._loss("sampled-softmax-loss", "Loss", tensors, {**drawn, **self.attributes})


class HierarchicalSigmoid(_SparseHead):
    """hierarchical-sigmoid, on the Huffman tree of `counts` or else on the default one. Keywords are its attributes."""

    def __init__(
        self, in_features: int, num_classes: int, bias: bool = True, *, counts: Any = None, **keywords: Any
    ) -> None:
        if num_classes < 2 or (counts is not None and len(counts) != num_classes):
            raise InputError(f"num_classes is {num_classes}, but it must be at least 2, and the length of any counts")
        super().__init__(in_features, num_classes - 1, bias, num_classes=num_classes, **keywords)
        tree = {} if counts is None else run("huffman-tree", {"Counts": torch.as_tensor(counts, device="cpu")})
        for buffer, name in (("path_table", "ClassPathTable"), ("path_code", "ClassPathCode")):
            self.register_buffer(buffer, tree[name].to(self.weight.device) if tree else None)

    def _tree(self) -> dict[str, Any]:
        return {"ClassPathTable": self.path_table, "ClassPathCode": self.path_code}

    def forward(self, x: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        tensors = {"X": x, "Label": labels, "Mask": mask, **self._tree()}
        return self._loss("hierarchical-sigmoid", "Out", tensors, self.attributes)

    @torch.no_grad()
    def predict(self, x: torch.Tensor, k: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probabilities and the numbers of each row's k best classes, as `torch.topk` orders them.

        The search runs on the CPU.
        """
        tensors = {"X": x, "W": self.weight, "Bias": self.bias, **self._tree()}
        on_host = {name: value.cpu() for name, value in tensors.items() if value is not None}
        best = run("hierarchical-top-k", on_host, k=k, num_classes=self.attributes["num_classes"])
        return best["LogProbabilities"].to(x.device), best["Classes"].to(x.device)
