"""linear-cross-entropy on both devices.

The rows that count are gathered first. A sweep over W then folds each panel of logits into a running summary of each
row (see `kernels/softmax.py`). The gradient needs the finished summary, so a second sweep computes the panels again,
unless one panel can hold all the classes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import LANES, Fault, panels
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, cast, load, present, rank, store, team, team_barrier
from opcli.kernels.softmax import merge, run_softmax, scaled_softmax, summary
from opcli.kernels.tables import gather
from opcli.ops.job import Block, Pass, Slab

TOP, REST, AT_LABEL = 0, 1, 2
MOST_ROWS = 1024  # of a panel on the CPU; a GPU's larger panels have more in proportion


class Panel(NamedTuple):
    z: Matrix
    first: int
    """The class of its first column."""
    bias: Matrix
    """The bias of its columns as one row, or None."""
    rows: Matrix
    """The block's row for each of its rows."""
    labels: Matrix
    """The labels of the whole block."""
    state: Matrix
    """For each of its rows, in float64: TOP, REST and AT_LABEL of the classes so far."""


def _add_bias(i: int, panel: Panel) -> None:
    if present(panel.bias):
        for c in range(rank() * LANES, panel.z.shape[1], team() * LANES):
            store(panel.z, i, c, load(panel.z, i, c) + cast(load(panel.bias, 0, c), panel.z))
        team_barrier()  # so that no thread reads a logit that lacks its bias


def fold(i: int, panel: Panel) -> None:
    _add_bias(i, panel)
    top, rest = summary(panel.z, i)
    state = panel.state
    if rank() == 0:
        if panel.first:
            state[i, TOP], state[i, REST] = merge(state[i, TOP], state[i, REST], np.float64(top), np.float64(rest), 1.0)
        else:
            state[i, TOP], state[i, REST] = top, rest
        column = panel.labels[panel.rows[i], 0] - panel.first
        if 0 <= column < panel.z.shape[1]:
            state[i, AT_LABEL] = panel.z[i, column]


def slopes(i: int, panel: Panel, is_whole: bool, dy: Matrix) -> None:
    """The logits become their gradient."""
    if is_whole:
        fold(i, panel)
        team_barrier()  # so that the team sees the state that its first thread wrote
    else:
        _add_bias(i, panel)
    top, rest = panel.state[i, TOP], panel.state[i, REST]
    scale = dy[panel.rows[i], 0] / (1 + rest)
    scaled_softmax(panel.z, i, top, scale, panel.z)
    team_barrier()  # so that no thread's softmax overwrites the label's entry
    column = panel.labels[panel.rows[i], 0] - panel.first
    if rank() == 0 and 0 <= column < panel.z.shape[1]:
        panel.z[i, column] = (
            math.expm1(panel.state[i, AT_LABEL] - top) - rest
        ) * scale  # softmax − 1, without cancelling


def write_loss(i: int, places: Matrix, state: Matrix, loss: Matrix) -> None:
    k = places[i]
    loss[i, 0] = state[k, TOP] - state[k, AT_LABEL] + math.log1p(state[k, REST]) if k >= 0 else 0.0


class Sweeps(Pass[Launcher]):
    def gather_rows(self, block: Block) -> Any:
        """Gather the rows that count. Returns each row's place among them, or −1."""
        launcher = self.launcher
        labels = np.asarray(block.targets.labels)[:, 0]
        rows = np.flatnonzero(labels != block.targets.ignored)
        places = np.full(len(labels), -1)
        if len(rows) and (labels[rows].min() < 0 or labels[rows].max() >= self.plan["K"]):
            raise Fault(0)
        places[rows] = np.arange(len(rows))
        self.rows = launcher.put(rows)
        self.x = gather(launcher, block["X"], self.plan.dtype, self.rows)
        self.state = launcher.empty((len(rows), 3), np.float64)
        return launcher.put(places)

    def sweep(self, block: Block, columns: int, summing: bool = False) -> Iterator[tuple[slice, Slab, Panel]]:
        """Each panel, with its rows and its part of W."""
        launcher = self.launcher
        dtype = self.plan.dtype
        for slab in block["W"].slabs(summing) if len(self.x) else ():
            for part in panels.spans(len(slab.values), columns):
                first = slab.first + part.start
                w = slab.values[part]
                w = w if w.dtype == dtype else gather(launcher, w, dtype)
                bias = block["Bias"][first : first + len(w)].reshape(1, -1) if "Bias" in block else None
                for rows in panels.spans(len(self.x), panels.panel_rows(launcher, len(w), dtype)):
                    z = panels.logits(launcher, self.x[rows], w)
                    panel = Panel(z, first, bias, self.rows[rows], block.targets.labels, self.state[rows])
                    yield rows, Slab(first, w, None if slab.sums is None else slab.sums[part]), panel

    def columns(self) -> int:
        """Of a panel. Neither it nor its part of W is much larger than the device likes."""
        entries = self.launcher.panel_bytes // self.plan.dtype.itemsize
        rows = min(len(self.x), MOST_ROWS * math.isqrt(entries >> 21 or 1))
        return max(entries // max(rows, self.plan["D"] // 2, 1), 64)

    def summarise(self, block: Block) -> None:
        for _, _, panel in self.sweep(block, self.columns()):
            run_softmax(self.launcher, fold, (panel.z,), panel, also=(panel.bias,))


class Forward(Sweeps):
    def __call__(self, block: Block) -> None:
        places = self.gather_rows(block)
        self.summarise(block)
        self.launcher.run(write_loss, len(places), 128, places, self.state, block["Loss"])


class Gradient(Sweeps):
    def prepare(self) -> None:
        self.dbias = (
            self.launcher.zeros((self.plan["K"], 1), self.plan.dtype) if "Bias@GRAD" in self.plan.outputs else None
        )

    def _holds_all_classes(self, block: Block) -> bool:
        """Whether one panel can, with rows enough, and without a large copy of W in a wider type."""
        plan = self.plan
        launcher = self.launcher
        copied = 0 if plan.inputs["W"].dtype == plan.dtype else plan["K"] * plan["D"] * plan.dtype.itemsize
        enough = panels.panel_rows(launcher, plan["K"], plan.dtype) >= min(len(self.x), panels.LEAST_ROWS)
        return block["W"].is_whole and enough and copied <= 8 * launcher.panel_bytes

    def __call__(self, block: Block) -> None:
        launcher = self.launcher
        dtype = self.plan.dtype
        places = self.gather_rows(block)
        if not (is_whole := self._holds_all_classes(block)):
            self.summarise(block)
        dx = launcher.zeros(self.x.shape, dtype) if "X@GRAD" in block else None
        ones = None if self.dbias is None else panels.ones(launcher, len(self.x), dtype)
        columns = self.plan["K"] if is_whole else self.columns()
        for rows, (first, w, dw), panel in self.sweep(block, columns, "W@GRAD" in self.plan.outputs):
            run_softmax(launcher, slopes, (panel.z, panel.z), panel, is_whole, block["Loss@GRAD"], also=(panel.bias,))
            if dx is not None:
                launcher.matmul(panel.z, w, dx[rows], add=True)
            if dw is not None:
                launcher.matmul(panel.z, self.x[rows], dw, flip_a=True, add=True)
            if self.dbias is not None and ones is not None:
                launcher.matmul(panel.z, ones[rows], self.dbias[first : first + len(w)], flip_a=True, add=True)
        if dx is not None:
            gather(launcher, dx, dtype, places, out=block["X@GRAD"])
        if "Loss" in block:
            launcher.run(write_loss, len(places), 128, places, self.state, block["Loss"])

    def finish(self) -> dict[str, Any]:
        return {"Bias@GRAD": self.dbias}
