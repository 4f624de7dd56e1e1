"""What the host finds out from a job's indices: bad values, one-hot labels, and attributes that follow from labels.

Kernels only notice a bad index, in the pass that reads it anyway. The refusal is worded here, from all the blocks, so
that it does not depend on their size.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from opcli.errors import InputError, Option, Words
from opcli.host import Array
from opcli.ops.job import Block, Job, counted, entry
from opcli.ops.losses import IGNORE_INDEX
from opcli.ops.padding import on_host
from opcli.ops.plan import Slot
from opcli.ops.tensors import MASK, Role

FIRST_LABELS = 1024
IndexBlocks: TypeAlias = Callable[[], Iterator[Block]]
"""Gives the job's blocks on the host, with only its indices, its mask and a loss's targets."""


def _checked(job: Job, block: Block, slot: Slot) -> Array:
    """The mask of the entries that must lie in range."""
    is_checked = block[slot.tensor.name] != job.attrs.get(slot.tensor.bounds.exempt)
    if slot.tensor.role is Role.ROW:
        is_checked &= counted(block) if job.plan.operator.loss else block.get(MASK.name, 1) != 0
    return is_checked


def _first_outside(job: Job, block: Block, slot: Slot) -> str:
    """The first entry of a bounded tensor that is out of range, in words. It is empty if there is none."""
    name = slot.tensor.name
    bounds = slot.tensor.bounds
    values = block[name]
    limit = job.plan[bounds.below]
    if values.size == 0 or (values.max() < limit and (bounds.padded or values.min() >= 0)):
        return ""
    bad = _checked(job, block, slot) & (values >= limit if bounds.padded else (values >= limit) | (values < 0))
    return entry(job, block, name, *divmod(int(bad.argmax()), bad.shape[1])) if bad.any() else ""


def _bounded(job: Job, block: Block) -> list[Slot]:
    return [slot for name, slot in job.plan.inputs.items() if slot.tensor.bounds.below and name in block]


def has_bad_index(job: Job, block: Block) -> bool:
    return any(_first_outside(job, block, slot) for slot in _bounded(job, block) if slot.tensor.role is Role.ROW)


class _Seen(NamedTuple):
    first_outside: str = ""
    lowest: int = 2**63
    highest: int = 0


def _hint(job: Job, slot: Slot, seen: _Seen) -> tuple[Words, ...]:
    operator = job.plan.operator
    bounds = slot.tensor.bounds
    if seen.highest == job.plan[bounds.below] and (seen.lowest >= 1 or bounds.padded):
        return (". The values look 1-based: subtract 1",)
    if seen.lowest < 0 and bounds.exempt in job.attrs:
        return f". If {seen.lowest} marks padding, give ", Option(bounds.exempt, seen.lowest)
    if seen.lowest == IGNORE_INDEX.default and operator.instead:
        return (f". {operator.name} takes no padding, but {operator.instead} does",)
    return ()


def check_ranges(job: Job, indices: IndexBlocks) -> None:
    found: dict[str, _Seen] = {}
    for block in indices():
        for slot in _bounded(job, block):
            values = block[slot.tensor.name][_checked(job, block, slot)]
            seen = found.setdefault(slot.tensor.name, _Seen())
            if len(values):
                first = seen.first_outside or _first_outside(job, block, slot)
                lowest = min(seen.lowest, int(values.min()))
                highest = max(seen.highest, int(values.max()))
                found[slot.tensor.name] = _Seen(first, lowest, highest)
    for name, seen in found.items():
        if seen.first_outside:
            slot = job.plan.inputs[name]
            limit, origin = job.plan.sizes[slot.tensor.bounds.below]
            problem = f"{seen.first_outside}, outside [0, {limit}), where {limit} is {origin}"
            raise InputError(problem, *_hint(job, slot, seen))


def refuse(job: Job, indices: IndexBlocks, block: Block, item: int) -> NoReturn:
    """Say why a kernel turned an item of this block down."""
    check_ranges(job, indices)
    with contextlib.suppress(KeyError):  # the tensors that `explain` could find fault with are not there
        job.plan.operator.explain(job, on_host(job, block), item)
    raise InputError(f"the input changed while it was read, near row {block.rows.start + item}")


def refuse_one_hot(job: Job, indices: IndexBlocks) -> None:
    """Refuse rows of 0 and 1 with a column for each class; or with fewer, if several rows hold one 1 each."""
    operator = job.plan.operator
    slot = job.plan.inputs[operator.label]
    exempt = job.attrs.get(slot.tensor.bounds.exempt)
    is_full = slot.width == job.plan[slot.tensor.bounds.below]
    rows_with_a_one = 0
    for block in indices():
        labels = block[operator.label]
        for some in (labels[:8], labels):  # a few rows usually settle it
            if ((some != 0) & (some != 1) & (some != exempt)).any():
                return
        ones = (labels == 1).sum(1)
        if ones.max(initial=0) > 1 and (not is_full or slot.width == 2):
            return
        rows_with_a_one += int(np.count_nonzero(ones))
    if rows_with_a_one >= (1 if is_full else 3):
        shape = job.as_stored(slot, job.shape(slot))
        raise InputError(
            f"{slot.label} has the shape {list(shape)} and looks one-hot, but it would be read as "
            f"{slot.width} classes for each row. Save its argmax",
            *operator.or_soft_labels(", or give "),
        )


def first_labels(job: Job, indices: IndexBlocks) -> Array:
    """The first labels that count, from which an attribute is derived."""
    found = np.empty(0, np.int64)
    for block in indices():
        labels = block[job.plan.operator.label].reshape(-1)
        if job.plan.operator.loss:
            labels = labels[labels != block.targets.ignored]
        found = np.concatenate([found, labels[: FIRST_LABELS - len(found)]])
        if len(found) == FIRST_LABELS:
            break
    return found
