"""linear-cross-entropy on both devices. The summary of a row is that of `kernels/softmax.py`."""

import math
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import LANES, Fault
from opcli.kernels.panels import Head, finish_logits, through_head
from opcli.kernels.primitives import (
    Matrix,
    cast,
    exp_nonpositive,
    load,
    present,
    rank,
    store,
    team,
    team_barrier,
    total,
    type_of,
)
from opcli.kernels.ranking import NO_TALLY, Metrics, tallied, write_metrics
from opcli.kernels.scalars import team_sum
from opcli.kernels.softmax import mean_of, merge, run_softmax, scaled_softmax, summary
from opcli.ops import linear
from opcli.ops.job import Block
from opcli.ops.linear import Stage, Tile
from opcli.ops.metrics import BY_ROW, has_metrics

TOP, REST, AT_LABEL, MEAN, MOMENT, BEST, BEFORE = COLUMNS = range(7)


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
    """For each of its rows, in float64: TOP, REST, AT_LABEL and the share in the MEAN of the classes so far.

    With metrics, the further columns complete the tally of `kernels/ranking.py`.
    """
    classes: int
    smoothing: float


def _note_label_and_mean(i: int, panel: Panel) -> None:
    share = mean_of(panel.z, i) * panel.z.shape[1] / panel.classes if panel.smoothing else 0.0
    if rank() == 0:
        panel.state[i, MEAN] = panel.state[i, MEAN] + share if panel.first else share
        column = panel.labels[panel.rows[i], 0] - panel.first
        if 0 <= column < panel.z.shape[1]:
            panel.state[i, AT_LABEL] = panel.z[i, column]


def fold(i: int, panel: Panel) -> None:
    finish_logits(i, panel.z, panel.head)
    _note_label_and_mean(i, panel)
    top, rest = summary(panel.z, i)
    state = panel.state
    if rank() == 0:
        if panel.first:
            state[i, TOP], state[i, REST] = merge(state[i, TOP], state[i, REST], np.float64(top), np.float64(rest), 1.0)
        else:
            state[i, TOP], state[i, REST] = top, rest


def _tally(state: Matrix, i: int) -> Any:
    return state[i, TOP], state[i, REST], state[i, MOMENT], int(state[i, BEST]), int(state[i, BEFORE])


def fold_with_metrics(i: int, panel: Panel, guesses: Matrix) -> None:
    """Until the sweep has reached the label, its logit is the one in `guesses`."""
    finish_logits(i, panel.z, panel.head)
    _note_label_and_mean(i, panel)
    team_barrier()  # so that the team sees the label's logit
    state = panel.state
    label = panel.labels[panel.rows[i], 0] + 0
    own = state[i, AT_LABEL] if label < panel.first + panel.z.shape[1] else guesses[i, 0] + 0.0
    tally = tallied(panel.z, i, panel.first, label, own, _tally(state, i) if panel.first else NO_TALLY)
    if rank() == 0:  # the team has read the state, as it has since exchanged sums
        state[i, TOP], state[i, REST], state[i, MOMENT], state[i, BEST], state[i, BEFORE] = tally


def guess_at_label(i: int, x: Matrix, w: Matrix, first: int, labels: Any, head: Head, guesses: Matrix) -> None:
    """The label's product with its bias, if `w` has its row. `labels` is the block's, and its row for each row of `x`.

    The logit is lowered by what a matrix product may round otherwise, so that an equal row of W counts as a tie.
    """
    row = labels[0][labels[1][i], 0] - first
    if 0 <= row < len(w):
        sums = sizes = cast(0, x)
        for c in range(rank() * LANES, x.shape[1], team() * LANES):
            terms = load(x, i, c) * cast(load(w, row, c), x)
            sums += terms
            sizes += abs(terms)
        slack = team_sum(total(sizes)) * (2.0**-52 if x.itemsize == 8 else 2.0**-23)
        value = type_of(x)(team_sum(total(sums)) - (slack if head.scale > 0 else -slack))
        if rank() == 0:
            guesses[i, 0] = value + type_of(x)(head.bias[0, row]) if present(head.bias) else value


def slopes(i: int, panel: Panel, is_whole: bool, is_folded: bool, dy: Matrix, dz: Matrix) -> None:
    """The gradient of the products. `dz` may be those products."""
    z = panel.z
    head = panel.head
    if is_whole:
        fold(i, panel)
        team_barrier()  # so that the team sees the state that its first thread wrote
    elif not is_folded:
        finish_logits(i, z, head)
    top, rest = panel.state[i, TOP], panel.state[i, REST]
    scale = dy[panel.rows[i], 0] / (1 + rest)
    moved = dy[panel.rows[i], 0] * panel.smoothing  # from the label to all the classes
    if head.cap == 0:
        scaled_softmax(z, i, top, scale * head.scale, moved * head.scale / panel.classes, dz)
    else:
        for c in range(rank() * LANES, z.shape[1], team() * LANES):
            logits = load(z, i, c, top)
            store(dz, i, c, through_head(exp_nonpositive(logits - top) * scale - moved / panel.classes, logits, head))
    team_barrier()  # so that no thread's softmax overwrites the label's entry
    column = panel.labels[panel.rows[i], 0] - panel.first
    if rank() == 0 and 0 <= column < z.shape[1]:
        logit = panel.state[i, AT_LABEL]
        plain = (math.expm1(logit - top) - rest) * scale  # softmax − 1, without cancelling
        dz[i, column] = through_head(plain + moved - moved / panel.classes, logit, head)


def write_loss(i: int, places: Matrix, state: Matrix, smoothing: float, loss: Matrix) -> None:
    k = places[i]
    value = 0.0
    if k >= 0:
        value = state[k, TOP] - state[k, AT_LABEL]
        if smoothing:
            value = (1 - smoothing) * value + smoothing * (state[k, TOP] - state[k, MEAN])
        value += math.log1p(state[k, REST])
    loss[i, 0] = value


def write_row_metrics(i: int, places: Matrix, state: Matrix, labels: Matrix, metrics: Metrics) -> None:
    k = places[i]
    write_metrics(i, _tally(state, k) if k >= 0 else NO_TALLY, labels[i, 0] + 0 if k >= 0 else -1, metrics)


class Sweeps(linear.Sweeps):
    def start(self, block: Block) -> Any:
        """Gather the rows that count. Returns each row's place among them, or −1."""
        labels = np.asarray(block.targets.labels)[:, 0]
        rows = np.flatnonzero(labels != block.targets.ignored)
        if len(rows) and (labels[rows].min() < 0 or labels[rows].max() >= self.plan["K"]):
            raise Fault(0)
        self.state = self.launcher.empty((len(rows), len(COLUMNS)), np.float64)
        return self.gather_rows(block, rows)

    def panel(self, block: Block, tile: Tile) -> Panel:
        return Panel(
            z=tile.products[0],
            first=tile.classes.first,
            head=tile.classes.heads[0],
            rows=self.rows[tile.rows],
            labels=block.targets.labels,
            state=self.state[tile.rows],
            classes=self.plan["K"],
            smoothing=self.plan.attrs["label_smoothing"],
        )

    def fold(self, block: Block, tile: Tile) -> None:
        panel = self.panel(block, tile)
        run_softmax(self.launcher, fold, (panel.z,), panel, also=(panel.head.bias,))

    def write_loss(self, block: Block, places: Any) -> None:
        args = places, self.state, self.plan.attrs["label_smoothing"], block["Loss"]
        self.launcher.run(write_loss, len(places), 128, *args)


class Forward(Sweeps):
    def __call__(self, block: Block) -> None:
        places = self.start(block)
        if self.plan.kept[has_metrics]:
            self._summarise_with_metrics(block)
            args = places, self.state, block.targets.labels, Metrics(*map(block.get, BY_ROW))
            self.launcher.run(write_row_metrics, len(places), 128, *args)
        else:
            self.summarise(block)
        self.write_loss(block, places)

    def _guesses(self, block: Block) -> Any:
        """Each label's logit, from a product of its own: a rank needs it from the first panel on."""
        launcher = self.launcher
        x = self.xs[0]
        guesses = launcher.empty((len(x), 1), self.plan.dtype)
        for first, w, _ in block["W"].slabs():
            head = self.head(block, self.plan.operator.heads[0], first, len(w))
            args = x, w, first, (block.targets.labels, self.rows), head, guesses
            launcher.run_rows(guess_at_label, len(x), (x, w), *args)
        launcher.run_rows(finish_logits, len(x), (guesses,), guesses, head._replace(bias=None))
        return guesses

    def _summarise_with_metrics(self, block: Block) -> None:
        guesses: Any = self._guesses(block) if len(self.rows) else None
        for tile in self.sweep(block, self.columns()):
            panel = self.panel(block, tile)
            run_softmax(
                self.launcher, fold_with_metrics, (panel.z,), panel, guesses[tile.rows], also=(panel.head.bias,)
            )


class Gradient(Sweeps, linear.Gradient):
    def slopes(self, block: Block, tile: Tile, stage: Stage, dy: Any, dz: Any) -> None:
        panel = self.panel(block, tile)
        args = panel, stage is Stage.NOTHING, stage is Stage.FOLDED, dy, dz
        run_softmax(self.launcher, slopes, (panel.z, dz), *args, also=(panel.head.bias,))

    def __call__(self, block: Block) -> None:
        places = self.start(block)
        self.differentiate(block, places)
        if "Loss" in block:
            self.write_loss(block, places)
