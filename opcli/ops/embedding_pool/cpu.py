"""embedding-pool on the CPU.

The table's gradient is itself a pooled lookup, with the roles exchanged: once the terms are sorted by their row of W,
each row in use is a sequence, whose ids name rows of the output's gradient. A job of one block is computed so.
"""

from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import native
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Matrix, present
from opcli.kernels.row_sums import make_key
from opcli.kernels.tables import FoundRows, Picks, RowIndex
from opcli.ops.embedding_pool import gradient
from opcli.ops.job import Block
from opcli.ops.plan import Plan
from opcli.ops.sequence_pool.cpu import Census, Forward, Launch, launch_for
from opcli.ops.sequence_pool.passes import NEAR, NOWHERE
from opcli.ops.sequence_pool.rows import NO_PADDING, Cut, Pooled, Rows, Rule

__all__ = ["Census", "Forward", "Gradient"]
SUM = Rule(0, 0.0, True)


class Runs(NamedTuple):
    """The terms that count, in the order of their rows of W."""

    weights: Matrix
    offsets: Matrix
    rows: Matrix


def find_runs(start: int, stop: int, keys: Matrix, picks: Picks, runs: Runs) -> int:
    """Each sorted key turns into its term's id. Returns the number of runs."""
    count = 0
    terms = 0
    last = -1
    for k in range(start, stop):
        row = keys[k] >> 32
        if row >= 0:
            i = keys[k] & 0xFFFFFFFF
            keys[terms] = picks.sources[i] if present(picks.sources) else i
            runs.weights[terms] = picks.weights[i]
            runs.offsets[count] = terms  # without a branch, which would be guessed wrong
            runs.rows[count] = row
            count += row != last
            last = row
            terms += 1
    runs.offsets[count] = terms
    return count


def _launch(plan: Plan) -> Launch:
    return launch_for(plan, is_max=False)


class Gradient(gradient.Gradient):
    launcher: Threads
    found: FoundRows | None = None

    def add(self, block: Block, picks: Picks) -> None:
        job = self.job
        if not self.plan.finds_rows or job.table_rows or len(block.rows) < job.rows:
            return super().add(block, picks)
        cpu = self.launcher
        count = job.rows
        x = picks.x
        keys = cpu.empty((count,), np.int64)
        native.call(make_key, 0, count, (picks.slots, 0, keys))
        keys.sort()
        runs = Runs(cpu.empty((count,), x.dtype), cpu.empty((count + 1,), np.int64), picks.slots.reshape(count))
        used = native.call(find_runs, 0, count, (keys, picks, runs))
        sums = cpu.empty((used, x.shape[1]), self.plan.outputs["W@GRAD"].dtype)
        self.found = FoundRows(runs.rows[:used], sums)
        rows = Rows(x, None, keys, runs.weights, NO_PADDING, RowIndex(len(x)), True if x.nbytes > NEAR else None)
        cut = Cut(runs.offsets[: used + 1], 0, count, None, 1, NOWHERE, 0)
        self.plan.kept[_launch].run(cpu, rows, cut, SUM, Pooled(sums))

    def finish(self) -> dict[str, Any]:
        return super().finish() if self.found is None else {"W@GRAD": self.found}
