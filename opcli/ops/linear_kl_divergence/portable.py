"""linear-kl-divergence on both devices. The summary of a row is that of `kernels/divergence.py`."""

from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.divergence import NO_SUMMARY, slopes_at, summarised, write_divergence
from opcli.kernels.panels import Head, finish_logits, through_head
from opcli.kernels.primitives import Matrix, load, rank, store, team
from opcli.kernels.softmax import run_softmax
from opcli.ops import linear
from opcli.ops.job import Block
from opcli.ops.linear import Stage, Tile

STATE = 8  # numbers in a summary


class Panels(NamedTuple):
    z: Matrix
    t: Matrix
    head: Head
    target_head: Head
    first: int
    """The class of their first column."""
    state: Matrix
    """The summary of each of their rows, over the classes so far."""


def _kept(state: Matrix, i: int) -> Any:
    return (
        (state[i, 0], state[i, 1]),
        (int(state[i, 2]), int(state[i, 3])),
        (state[i, 4], state[i, 5], state[i, 6], state[i, 7]),
    )


def _folded(i: int, panels: Panels) -> Any:
    state = panels.state
    summary = summarised(panels.z, panels.t, i, panels.first, _kept(state, i) if panels.first else NO_SUMMARY)
    if rank() == 0:  # the team has read the state, as it has since exchanged sums
        state[i, 0], state[i, 1] = summary[0]
        state[i, 2], state[i, 3] = summary[1]
        state[i, 4], state[i, 5], state[i, 6], state[i, 7] = summary[2]
    return summary


def fold(i: int, panels: Panels) -> None:
    finish_logits(i, panels.z, panels.head)
    finish_logits(i, panels.t, panels.target_head)
    _folded(i, panels)


def slopes(i: int, panels: Panels, is_whole: bool, is_folded: bool, rows: Matrix, dy: Matrix, dz: Matrix) -> None:
    """The gradient of the products in `z`, which `dz` may be. `rows` has the block's row for each."""
    z = panels.z
    if not is_folded:
        finish_logits(i, z, panels.head)
        finish_logits(i, panels.t, panels.target_head)
    summary = _folded(i, panels) if is_whole else _kept(panels.state, i)
    for c in range(rank() * LANES, z.shape[1], team() * LANES):
        logits = load(z, i, c, summary[0][1])
        store(dz, i, c, through_head(slopes_at(logits, panels.t, i, c, summary, dy[rows[i], 0]), logits, panels.head))


def write_results(i: int, places: Matrix, state: Matrix, loss: Matrix, same_top: Matrix) -> None:
    write_divergence(i, _kept(state, places[i]) if places[i] >= 0 else NO_SUMMARY, places[i] >= 0, loss, same_top)


class Sweeps(linear.Sweeps):
    def start(self, block: Block) -> Any:
        """Gather the rows that count. Returns each row's place among them, or −1."""
        labels, ignored = block.targets
        rows = np.arange(len(block.rows)) if labels is None else np.flatnonzero(np.asarray(labels) != ignored)
        self.state = self.launcher.empty((len(rows), STATE), np.float64)
        return self.gather_rows(block, rows)

    def launch(self, kernel: Any, tile: Tile, *args: Any, written: Any = None) -> None:
        z, t = tile.products
        head, target_head = tile.classes.heads
        panels = Panels(z, t, head, target_head, tile.classes.first, self.state[tile.rows])
        run_softmax(self.launcher, kernel, (z, t), panels, *args, also=(head.bias, target_head.bias, written))

    def fold(self, block: Block, tile: Tile) -> None:
        self.launch(fold, tile)

    def write_results(self, block: Block, places: Any) -> None:
        self.launcher.run(write_results, len(places), 128, places, self.state, block.get("Loss"), block.get("SameTop"))


class Forward(Sweeps):
    def __call__(self, block: Block) -> None:
        places = self.start(block)
        self.summarise(block)
        self.write_results(block, places)


class Gradient(Sweeps, linear.Gradient):
    def slopes(self, block: Block, tile: Tile, stage: Stage, dy: Any, dz: Any) -> None:
        done = stage is Stage.NOTHING, stage is Stage.FOLDED
        self.launch(slopes, tile, *done, self.rows[tile.rows], dy, dz, written=dz)

    def __call__(self, block: Block) -> None:
        places = self.start(block)
        self.differentiate(block, places)
        if "Loss" in block or "SameTop" in block:
            self.write_results(block, places)
