"""Padding, once for every loss: each row's target, whether it counts, and the totals of each sequence."""

from typing import Any

import numpy as np

from opcli.host import widened
from opcli.kernels.launch import HOST, Launcher
from opcli.kernels.primitives import Matrix, present, rank, team
from opcli.kernels.scalars import last_at_most, team_sum
from opcli.kernels.targets import Targets, counts
from opcli.ops.declare import MASK, Kind, Role
from opcli.ops.job import Block, Job, Pass, refuse_first
from opcli.ops.losses import IGNORE_INDEX, SEQUENCE_LOSS, SEQUENCE_ROWS, SHIFT
from opcli.ops.plan import Slot


def looks_ahead(job: Job, slot: Slot) -> bool:
    """Whether a block holds one more row of this tensor, where there is one, since a shift crosses its edge."""
    return bool(job.attrs.get(SHIFT.name)) and (slot.tensor.target or slot.tensor is MASK)


def aim_row(i: int, given: Targets, mask: Matrix, offsets: Matrix, first: int, rows: int, out: Matrix) -> bool:
    """With `offsets` the labels are shifted, and the last row of a sequence has none. `rows` is the whole job's."""
    live, source = not present(mask) or mask[i, 0] != 0, i + present(offsets)
    if present(offsets):
        end = min(offsets[last_at_most(offsets, len(offsets) - 1, first + i) + 1] + 0, rows)
        live = live and first + source < end and (not present(mask) or mask[source, 0] != 0)
    for t in range(out.shape[1]):
        out[i, t] = given.ignored if not live else given.labels[source, t] if present(given.labels) else 0
    return present(mask) and mask[i, 0] >> 1 != 0


def aimed(job: Job, block: Block, launcher: Launcher) -> Block:
    """The block as a loss's kernels see it: with `targets`, and with each row's own targets in that row."""
    plan, name = job.plan, job.plan.operator.label
    is_hard = name in block and plan.inputs[name].tensor.kind is not Kind.FLOAT
    given = Targets(block[name], plan.attrs[IGNORE_INDEX.name]) if is_hard else Targets(None, -1)
    if not plan.attrs[SHIFT.name] and MASK.name not in block:
        block.targets = given
        return block
    rows, shifts = len(block.rows), plan.attrs[SHIFT.name]
    labels = launcher.empty((rows, given.labels.shape[1] if is_hard else 1), np.int64)
    launcher.run(
        aim_row,
        rows,
        64,
        given,
        block.get(MASK.name),
        block.offsets if shifts else None,
        block.rows.start,
        job.rows,
        labels,
    )
    moved = {
        each: block[each][1:] for each, slot in plan.inputs.items() if shifts and slot.tensor.target and each in block
    }
    block = block.holding({**block, **moved, **({name: labels} if is_hard else {})})
    block.targets = Targets(labels, given.ignored)
    return block


def on_host(job: Job, block: Block) -> Block:
    """As `aimed`, for any operator, and for NumPy to look at: its mask is checked, and no tensor lacks a row."""
    rows, block = (
        len(block.rows),
        block.holding({name: widened(np.asarray(value)) for name, value in block.items() if hasattr(value, "shape")}),
    )
    block.offsets = None if block.offsets is None else np.asarray(block.offsets)
    if MASK.name in block:
        refuse_first(
            job, block, MASK.name, (block[MASK.name] != 0) & (block[MASK.name] != 1), ", but a mask holds only 0 and 1"
        )
    if not job.plan.operator.loss:
        return block
    block = aimed(job, block, HOST)
    for name, slot in job.plan.inputs.items():
        if name in block and slot.tensor.role is Role.ROW and len(block[name]) != rows:
            block[name] = np.concatenate([block[name], np.zeros((1, slot.width), block[name].dtype)])[:rows]
    return block


def add_up(s: int, loss: Matrix, targets: Targets, offsets: Matrix, first: int, carried: Any, out: Any) -> None:
    """`out` is the sequences' sums and rows, and `carried` what earlier blocks found of the first."""
    value, rows = 0.0, 0
    if present(carried[0]) and s == 0 and rank() == 0:
        value, rows = carried[0][0, 0] + 0.0, carried[1][0, 0] + 0
    for i in range(max(offsets[s] - first, 0) + rank(), min(offsets[s + 1] - first, len(loss)), team()):
        value, rows = value + loss[i, 0], rows + counts(targets, i)
    value, rows = team_sum(value), team_sum(rows)
    if rank() == 0:
        out[0][s, 0], out[1][s, 0] = value, rows


class Padded(Pass[Launcher]):
    """A loss's own pass, between the two steps that padding adds."""

    carried: tuple[Any, Any] = None, None

    def __init__(self, inner: Pass[Any]) -> None:
        self.inner, self.job, self.launcher = inner, inner.job, inner.launcher

    def __call__(self, block: Block) -> None:
        launcher, block = self.launcher, aimed(self.job, block, self.launcher)
        if block.rows:
            self.inner(block)
        if SEQUENCE_LOSS.name in block:
            out, mean = (block[SEQUENCE_LOSS.name], block[SEQUENCE_ROWS.name]), len(block.rows) // len(block.sequences)
            args = block[self.job.plan.operator.loss], block.targets, block.offsets, block.rows.start, self.carried, out
            launcher.run(add_up, len(block.sequences), 16 * mean, *args, team=launcher.team_for(mean // 4, 256))
            self.carried = (None, None)
            if block.unfinished:
                self.carried = launcher.empty((1, 1), np.float64), launcher.empty((1, 1), np.int64)
                for kept, sums in zip(self.carried, out, strict=True):
                    launcher.write(kept, sums[len(sums) - 1 :])

    def finish(self) -> dict[str, Any]:
        return self.inner.finish()
