"""The steps that look at the labels before any kernel does."""

from collections.abc import Callable, Iterator

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.ops.declare import Kind
from opcli.ops.job import Block, Job
from opcli.ops.losses import SOFT_LABEL
from opcli.ops.plan import Plan

FIRST_LABELS = 1024


def may_be_one_hot(plan: Plan) -> bool:
    slot = plan.steps[-1].reads.get(plan.operator.label)
    if slot is None or slot.tensor.kind is Kind.FLOAT or not slot.tensor.below:
        return False
    classes = plan[slot.tensor.below]
    return slot.width == classes >= 2 or 3 <= slot.width < classes


def _refuse_one_hot(job: Job, blocks: Iterator[Block]) -> None:
    """Rows of 0 and 1 with a column for each class; or with fewer, if several rows hold one 1 each."""
    name = job.plan.operator.label
    slot, ones, spared = job.plan.inputs[name], 0, job.attrs.get(job.plan.inputs[name].tensor.spared)
    is_full = slot.width == job.plan[slot.tensor.below]
    for block in blocks:
        for labels in (block[name][:8], block[name]):  # a few rows usually settle it
            if ((labels != 0) & (labels != 1) & (labels != spared)).any():
                return
        each_row = (labels == 1).sum(1)
        if each_row.max(initial=0) > 1 and (not is_full or slot.width == 2):
            return
        ones += int(np.count_nonzero(each_row))
    if ones >= (1 if is_full else 3):
        raise InputError(
            f"{slot.label} has the shape {list(job.shape(slot))} and looks one-hot, but it would "
            f"be read as {slot.width} "
            "classes for each row. Save its argmax" + ", or give --soft-label" * (SOFT_LABEL.name in job.attrs)
        )


def _first_labels(job: Job, blocks: Iterator[Block]) -> Array:
    name, found = job.plan.operator.label, np.empty(0, np.int64)
    for block in blocks:
        labels = block[name].reshape(-1)
        labels = labels[labels != block.targets.ignored] if job.plan.operator.loss else labels
        found = np.concatenate([found, labels[: FIRST_LABELS - len(found)]])
        if len(found) == FIRST_LABELS:
            break
    return found


def settle(job: Job, blocks: Callable[[], Iterator[Block]]) -> Job:
    """The job with its derived attributes, unless its labels are one-hot. `blocks` gives those of its indices."""
    if may_be_one_hot(job.plan):
        _refuse_one_hot(job, blocks())
    for attribute in job.plan.operator.attributes if job.plan.derived else ():
        if attribute.derive and job.attrs[attribute.name] is None:
            job = job._replace(attrs={**job.attrs, attribute.name: attribute.derive(_first_labels(job, blocks()))})
    return job
