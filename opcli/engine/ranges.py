"""Words for bad indices. Kernels only notice them, in the pass that reads them anyway."""

import contextlib
from typing import NoReturn

from opcli.engine import padding
from opcli.errors import InputError
from opcli.ops.declare import MASK, Role
from opcli.ops.job import Block, Job, counted, refuse_first
from opcli.ops.losses import IGNORE_INDEX


def check_ranges(job: Job, block: Block) -> None:
    """For a block that `padding.on_host` has made."""
    operator = job.plan.operator
    for name, slot in job.plan.inputs.items():
        tensor = slot.tensor
        if not tensor.below or name not in block or block[name].size == 0:
            continue
        values, (limit, origin) = block[name], job.plan.sizes[tensor.below]
        if values.max() < limit and (tensor.padded or values.min() >= 0):
            continue
        live = values != job.attrs.get(tensor.spared)
        if tensor.role is Role.ROW:
            live &= counted(block) if operator.loss else block.get(MASK.name, 1) != 0
        lowest, highest, hint = values.min(initial=limit, where=live), values.max(initial=0, where=live), ""
        if highest == limit and (lowest >= 1 or tensor.padded):
            hint = ". The values look 1-based: subtract 1"
        elif lowest < 0 and tensor.spared in job.attrs:
            hint = f". If {lowest} marks padding, give --{tensor.spared.replace('_', '-')} {lowest}"
        elif lowest == IGNORE_INDEX.default and operator.instead:
            hint = f". {operator.name} takes no padding, but {operator.instead} does"
        bad = live & ((values >= limit) | ((values < 0) & (not tensor.padded)))
        refuse_first(job, block, name, bad, f", outside [0, {limit}), where {limit} is {origin}{hint}")


def refuse(job: Job, block: Block, item: int) -> NoReturn:
    """Say why a kernel turned an item of this block down."""
    block = padding.on_host(job, block)
    check_ranges(job, block)
    with contextlib.suppress(KeyError):  # the tensors that it could have found fault with are not there
        job.plan.operator.explain(job, block, item)
    raise InputError(f"the input changed while it was read, near row {block.rows.start + item}")
