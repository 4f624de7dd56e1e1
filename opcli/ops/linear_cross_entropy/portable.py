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
from opcli.kernels.panels import Head, finish_logits, through_head
from opcli.kernels.primitives import Matrix, exp_nonpositive, load, rank, store, team, team_barrier
from opcli.kernels.softmax import mean_of, merge, run_softmax, scaled_softmax, summary
from opcli.kernels.tables import gather
from opcli.ops.job import Block, Pass, Slab

TOP, REST, AT_LABEL, MEAN = COLUMNS = range(4)
MOST_ROWS = 1024  # of a panel on the CPU; a GPU's larger panels have more in proportion


class Panel(NamedTuple):
    z: Matrix
    first: int
    """The class of its first column."""
    head: Head
    rows: Matrix
    """The block's row for each of its rows."""
    labels: Matrix
    """The labels of the whole block."""
    state: Matrix
    """For each of its rows, in float64: TOP, REST, AT_LABEL and the share in the MEAN of the classes so far."""
    classes: int
    smoothing: float


def fold(i: int, panel: Panel) -> None:
    finish_logits(i, panel.z, panel.head)
    top, rest = summary(panel.z, i)
    spread = mean_of(panel.z, i) * panel.z.shape[1] / panel.classes if panel.smoothing else 0.0
    state = panel.state
    if rank() == 0:
        if panel.first:
            state[i, TOP], state[i, REST] = merge(state[i, TOP], state[i, REST], np.float64(top), np.float64(rest), 1.0)
        else:
            state[i, TOP], state[i, REST] = top, rest
        state[i, MEAN] = state[i, MEAN] + spread if panel.first else spread
        column = panel.labels[panel.rows[i], 0] - panel.first
        if 0 <= column < panel.z.shape[1]:
            state[i, AT_LABEL] = panel.z[i, column]


def slopes(i: int, panel: Panel, is_whole: bool, dy: Matrix) -> None:
    """The products become their gradient."""
    z = panel.z
    head = panel.head
    if is_whole:
        fold(i, panel)
        team_barrier()  # so that the team sees the state that its first thread wrote
    else:
        finish_logits(i, z, head)
    top, rest = panel.state[i, TOP], panel.state[i, REST]
    scale = dy[panel.rows[i], 0] / (1 + rest)
    moved = dy[panel.rows[i], 0] * panel.smoothing  # from the label to all the classes
    if head.cap == 0 and panel.smoothing == 0:
        scaled_softmax(z, i, top, scale * head.scale, z)
    else:
        for c in range(rank() * LANES, z.shape[1], team() * LANES):
            logits = load(z, i, c, top)
            store(z, i, c, through_head(exp_nonpositive(logits - top) * scale - moved / panel.classes, logits, head))
    team_barrier()  # so that no thread's softmax overwrites the label's entry
    column = panel.labels[panel.rows[i], 0] - panel.first
    if rank() == 0 and 0 <= column < z.shape[1]:
        logit = panel.state[i, AT_LABEL]
        plain = (math.expm1(logit - top) - rest) * scale  # softmax − 1, without cancelling
        z[i, column] = through_head(plain + moved - moved / panel.classes, logit, head)


def write_loss(i: int, places: Matrix, state: Matrix, smoothing: float, loss: Matrix) -> None:
    k = places[i]
    value = 0.0
    if k >= 0:
        value = state[k, TOP] - state[k, AT_LABEL]
        if smoothing:
            value = (1 - smoothing) * value + smoothing * (state[k, TOP] - state[k, MEAN])
        value += math.log1p(state[k, REST])
    loss[i, 0] = value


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
        self.state = launcher.empty((len(rows), len(COLUMNS)), np.float64)
        return launcher.put(places)

    def sweep(self, block: Block, columns: int, summing: bool = False) -> Iterator[tuple[slice, Slab, Panel]]:
        """Each panel, with its rows and its part of W."""
        launcher = self.launcher
        dtype = self.plan.dtype
        attrs = self.plan.attrs
        labels = block.targets.labels
        for slab in block["W"].slabs(summing) if len(self.x) else ():
            for part in panels.spans(len(slab.values), columns):
                first = slab.first + part.start
                w = slab.values[part]
                w = w if w.dtype == dtype else gather(launcher, w, dtype)
                bias = block["Bias"][first : first + len(w)].reshape(1, -1) if "Bias" in block else None
                head = Head(bias, attrs["logit_scale"], attrs["softcap"])
                for rows in panels.spans(len(self.x), panels.panel_rows(launcher, len(w), dtype)):
                    z = panels.logits(launcher, self.x[rows], w)
                    panel = Panel(
                        z,
                        first,
                        head,
                        self.rows[rows],
                        labels,
                        self.state[rows],
                        self.plan["K"],
                        attrs["label_smoothing"],
                    )
                    yield rows, Slab(first, w, None if slab.sums is None else slab.sums[part]), panel

    def columns(self) -> int:
        """Of a panel. Neither it nor its part of W is much larger than the device likes."""
        entries = self.launcher.panel_bytes // self.plan.dtype.itemsize
        rows = min(len(self.x), MOST_ROWS * math.isqrt(entries >> 21 or 1))
        return max(entries // max(rows, self.plan["D"] // 2, 1), 64)

    def summarise(self, block: Block) -> None:
        for _, _, panel in self.sweep(block, self.columns()):
            run_softmax(self.launcher, fold, (panel.z,), panel, also=(panel.head.bias,))

    def write_loss(self, block: Block, places: Any) -> None:
        args = places, self.state, self.plan.attrs["label_smoothing"], block["Loss"]
        self.launcher.run(write_loss, len(places), 128, *args)


class Forward(Sweeps):
    def __call__(self, block: Block) -> None:
        places = self.gather_rows(block)
        self.summarise(block)
        self.write_loss(block, places)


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
            run_softmax(
                launcher, slopes, (panel.z, panel.z), panel, is_whole, block["Loss@GRAD"], also=(panel.head.bias,)
            )
            if dx is not None:
                launcher.matmul(panel.z, w, dx[rows], add=True)
            if dw is not None:
                launcher.matmul(panel.z, self.x[rows], dw, flip_a=True, add=True)
            if self.dbias is not None and ones is not None:
                launcher.matmul(panel.z, ones[rows], self.dbias[first : first + len(w)], flip_a=True, add=True)
        if dx is not None:
            gather(launcher, dx, dtype, places, out=block["X@GRAD"])
        if "Loss" in block:
            self.write_loss(block, places)

    def finish(self) -> dict[str, Any]:
        return {"Bias@GRAD": self.dbias}
