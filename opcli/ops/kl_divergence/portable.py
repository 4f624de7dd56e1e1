"""kl-divergence on both devices."""

import math
from typing import Any

from opcli.kernels import LANES
from opcli.kernels.divergence import NO_SUMMARY, slopes_at, summarised, write_divergence
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, load, rank, store, team
from opcli.kernels.softmax import clear, run_softmax
from opcli.kernels.targets import Targets, counts
from opcli.ops.job import Block, Pass

MOST_THREADS = 512


def _summary(i: int, z: Matrix, t: Matrix, targets: Targets, results: Any) -> Any:
    """It writes the `results`, which are the loss and SameTop."""
    live = counts(targets, i)
    summary = summarised(z, t, i, 0, NO_SUMMARY) if live else NO_SUMMARY
    if rank() == 0:
        write_divergence(i, summary, live, results[0], results[1])
    return summary


def divergence(i: int, z: Matrix, t: Matrix, targets: Targets, results: Any) -> None:
    _summary(i, z, t, targets, results)


def gradient(i: int, z: Matrix, t: Matrix, targets: Targets, results: Any, dy: Matrix, dz: Matrix) -> None:
    summary = _summary(i, z, t, targets, results)
    if not counts(targets, i):
        clear(dz, i)
        return
    for c in range(rank() * LANES, z.shape[1], team() * LANES):
        store(dz, i, c, slopes_at(load(z, i, c, -math.inf), t, i, c, summary, dy[i, 0]))


class Forward(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        rows = block["Logits"], block["TargetLogits"]
        args = *rows, block.targets, (block["Loss"], block.get("SameTop"))
        run_softmax(self.launcher, divergence, rows, *args, most=MOST_THREADS)


class Gradient(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        rows = block["Logits"], block["TargetLogits"]
        dz = block["Logits@GRAD"]
        args = *rows, block.targets, (block.get("Loss"), block.get("SameTop")), block["Loss@GRAD"], dz
        run_softmax(self.launcher, gradient, (*rows, dz), *args, most=MOST_THREADS)
