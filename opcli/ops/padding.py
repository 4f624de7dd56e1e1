"""Padding, once for every loss: each row's target, whether it counts, and the totals of each sequence."""

from typing import Any, NamedTuple

import numpy as np

from opcli.host import widened
from opcli.kernels.launch import HOST, Launcher
from opcli.kernels.primitives import Matrix, present, rank, team
from opcli.kernels.scalars import last_at_most, team_sum
from opcli.kernels.signature import Kernel
from opcli.kernels.targets import Targets, counts
from opcli.ops.job import Block, Job, Pass, refuse_first
from opcli.ops.losses import COUNTED, IGNORE_INDEX, LOSS_MASK, SEQUENCE_LOSS, SEQUENCE_ROWS, SHIFT
from opcli.ops.metrics import CORRECT, RANK
from opcli.ops.tensors import MASK, Kind, Role


class Masks(NamedTuple):
    """Either may be None."""

    rows: Matrix
    labels: Matrix


def _is_in(mask: Matrix, i: int) -> bool:
    return not present(mask) or mask[i, 0] != 0


def find_target(i: int, given: Targets, masks: Masks, offsets: Matrix, first: int, rows: int, out: Matrix) -> bool:
    """With `offsets` the labels are shifted, and the last row of a sequence has none. `rows` is the whole job's."""
    live = _is_in(masks.rows, i)
    source = i + 1 if present(offsets) else i
    if present(offsets):
        end = min(offsets[last_at_most(offsets, len(offsets) - 1, first + i) + 1] + 0, rows)
        live = live and first + source < end and _is_in(masks.rows, source)
    live = live and _is_in(masks.labels, source)
    for t in range(out.shape[1]):
        out[i, t] = given.ignored if not live else given.labels[source, t] if present(given.labels) else 0
    is_bad = present(masks.rows) and masks.rows[i, 0] >> 1 != 0
    return is_bad or (present(masks.labels) and masks.labels[i, 0] >> 1 != 0)


class FindTargets(Pass[Launcher]):
    """Give the block its `targets`, and move each row's own targets into that row."""

    takes_empty_sequences = True

    def __call__(self, block: Block) -> None:
        plan = self.plan
        name = plan.operator.label
        is_hard = name in block and plan.inputs[name].tensor.kind is not Kind.FLOAT
        block.targets = given = Targets(block[name], plan.attrs[IGNORE_INDEX.name]) if is_hard else Targets(None, -1)
        shifts = plan.attrs[SHIFT.name]
        if not shifts and MASK.name not in block and LOSS_MASK.name not in block:
            return
        labels = self.launcher.empty((len(block.rows), given.labels.shape[1] if is_hard else 1), np.int64)
        masks = Masks(block.get(MASK.name), block.get(LOSS_MASK.name))
        args = given, masks, block.offsets if shifts else None, block.rows.start, self.job.rows, labels
        self.launcher.run(find_target, len(labels), 64, *args)
        for each, slot in plan.inputs.items():
            if shifts and slot.tensor.target and each in block:
                block[each] = block[each][1:]
        if is_hard:
            block[name] = labels
        block.targets = Targets(labels, given.ignored)


def on_host(job: Job, given: Block) -> Block:
    """A copy of any operator's block for NumPy to look at. Its masks are checked, and a loss's has its targets."""
    block = given.holding(
        {name: widened(np.asarray(value)) for name, value in given.items() if hasattr(value, "shape")}
    )
    block.offsets = None if block.offsets is None else np.asarray(block.offsets)
    for name in (MASK.name, LOSS_MASK.name):
        if (mask := block.get(name)) is not None:
            refuse_first(job, block, name, (mask != 0) & (mask != 1), ", but a mask holds only 0 and 1")
    if not job.plan.operator.loss:
        return block
    if block.targets is None:
        FindTargets(job, HOST)(block)
    elif block.targets.labels is not None:
        block.targets = block.targets._replace(labels=np.asarray(block.targets.labels))
    rows = len(block.rows)
    for name, slot in job.plan.inputs.items():  # a shift leaves a row too few or too many
        if name in block and slot.tensor.role is Role.ROW and len(block[name]) != rows:
            block[name] = np.concatenate([block[name], np.zeros((1, slot.width), block[name].dtype)])[:rows]
    return block


def mark_counted(i: int, targets: Targets, out: Matrix) -> None:
    out[i, 0] = counts(targets, i)


class MarkCounted(Pass[Launcher]):
    def __call__(self, block: Block) -> None:
        self.launcher.run(mark_counted, len(block.rows), 16, block.targets, block[COUNTED.name])


def _rows_of(s: int, offsets: Matrix, first: int, count: int) -> tuple[int, int]:
    """The rows that a sequence has in a block of `count` rows, from row `first` on."""
    return max(offsets[s] - first, 0), min(offsets[s + 1] - first, count)


def add_up(s: int, loss: Matrix, targets: Targets, offsets: Matrix, first: int, carried: Any, out: Any) -> None:
    """`out` is the sequences' sums and rows, and `carried` what earlier blocks found of the first."""
    value = 0.0
    rows = 0
    if present(carried[0]) and s == 0 and rank() == 0:
        value = carried[0][0, 0] + 0.0
        rows = carried[1][0, 0] + 0
    begin, end = _rows_of(s, offsets, first, len(loss))
    for i in range(begin + rank(), end, team()):
        value += loss[i, 0]
        rows += counts(targets, i)
    value = team_sum(value)
    rows = team_sum(rows)
    if rank() == 0:
        out[0][s, 0] = value
        out[1][s, 0] = rows


def count_correct(s: int, ranks: Matrix, offsets: Matrix, first: int, carried: Matrix, out: Matrix) -> None:
    rows = carried[0, 0] + 0 if present(carried) and s == 0 and rank() == 0 else 0
    begin, end = _rows_of(s, offsets, first, len(ranks))
    for i in range(begin + rank(), end, team()):
        rows += ranks[i, 0] == 0
    rows = team_sum(rows)
    if rank() == 0:
        out[s, 0] = rows


class BySequence(Pass[Launcher]):
    takes_empty_sequences = True

    def launch(self, kernel: Kernel, block: Block, *args: Any) -> None:
        mean = len(block.rows) // len(block.sequences)
        self.launcher.run(kernel, len(block.sequences), 16 * mean, *args, team=self.launcher.team_for(mean // 4, 256))

    def carry(self, block: Block, results: Any) -> Any:
        """A copy of the last result if its sequence goes on, and else None."""
        if not block.unfinished:
            return None
        self.launcher.write(kept := self.launcher.empty((1, 1), results.dtype), results[len(results) - 1 :])
        return kept


class SequenceSums(BySequence):
    carried: tuple[Any, Any] = None, None

    def __call__(self, block: Block) -> None:
        shape = len(block.sequences), 1
        sums = block[SEQUENCE_LOSS.name] if SEQUENCE_LOSS.name in block else self.launcher.empty(shape, np.float64)
        rows = block[SEQUENCE_ROWS.name] if SEQUENCE_ROWS.name in block else self.launcher.empty(shape, np.int64)
        loss = block[self.plan.operator.loss]
        self.launch(add_up, block, loss, block.targets, block.offsets, block.rows.start, self.carried, (sums, rows))
        self.carried = self.carry(block, sums), self.carry(block, rows)


class SequenceCorrect(BySequence):
    carried: Any = None

    def __call__(self, block: Block) -> None:
        out = block[CORRECT.name]
        self.launch(count_correct, block, block[RANK.name], block.offsets, block.rows.start, self.carried, out)
        self.carried = self.carry(block, out)
