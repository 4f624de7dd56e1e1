"""Whole training steps with opcli and in PyTorch alone: python -m tools.time_training

Each figure comes from a process of its own. The memory is the peak above what the model took before its first step.
"""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

import opcli.torch

Step = Callable[[], None]


def _step(loss: Callable[[], torch.Tensor], parameters: list[torch.Tensor]) -> Step:
    optimiser = torch.optim.SGD(parameters, 0.01)

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def recommender(is_ours: bool) -> Step:
    """Eight tables of 100,000 × 32 with sparse gradients, a batch of 512 bags of about 3 ids, and a dense layer."""
    tables = [torch.randn(100_000, 32, requires_grad=True) for _ in range(8)]
    lengths = [torch.randint(1, 6, (512,)) for _ in tables]
    ids = [(100_000 ** torch.rand(int(each.sum()))).long() - 1 for each in lengths]
    starts = [each.cumsum(0) - each for each in lengths]
    top = torch.nn.Linear(8 * 32, 1)
    clicks = torch.rand(512, 1).round()

    def pooled(at: int) -> torch.Tensor:
        if not is_ours:
            return F.embedding_bag(ids[at], tables[at], starts[at], mode="sum", sparse=True)
        bags = {"Ids": ids[at], "starts": starts[at], "W": tables[at]}
        return opcli.torch.run("embedding-pool", bags, pooltype="SUM", is_sparse=True)["Out"]

    def loss() -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(top(torch.cat([pooled(at) for at in range(8)], 1)), clicks)

    return _step(loss, [*tables, *top.parameters()])


def language_model(is_ours: bool) -> Step:
    """A transformer layer of width 256 between a tied embedding and head of 50,257 classes, on 8 × 512 tokens."""
    embedding = torch.nn.Embedding(50_257, 256)
    torch.nn.init.normal_(embedding.weight, std=0.02)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    causal = torch.nn.Transformer.generate_square_subsequent_mask(512)
    tokens = torch.randint(50_257, (8, 512))

    def loss() -> torch.Tensor:
        x = layer(embedding(tokens), causal, is_causal=True)
        if not is_ours:
            return F.cross_entropy((x[:, :-1] @ embedding.weight.T).flatten(0, 1), tokens[:, 1:].flatten())
        head = {"X": x, "W": embedding.weight, "Label": tokens}
        return opcli.torch.run("linear-cross-entropy", head, shift=True, reduction="mean")["Loss"]

    return _step(loss, [embedding.weight, *layer.parameters()])


MODELS: dict[str, Any] = {model.__name__: model for model in (recommender, language_model)}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(model: str, side: str) -> None:
    torch.manual_seed(0)
    step = MODELS[model](side == "opcli")
    before = _peak_megabytes()
    step()
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < 2:
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    print(f"{model:16}{side:9}{1e3 * statistics.median(seconds):9.2f} ms{_peak_megabytes() - before:8.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    for name in () if sys.argv[1:] else MODELS:
        for each in ("opcli", "PyTorch"):
            subprocess.run([sys.executable, "-m", "tools.time_training", name, each], check=True)
