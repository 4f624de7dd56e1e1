"""Words for bad indices. Kernels only notice them, in the pass that reads them anyway."""

from typing import NoReturn

from opcli.engine.plan import Plan
from opcli.ops.job import Block, refuse_first


def check_ranges(plan: Plan, block: Block) -> None:
    job = plan.job
    for name, given in plan.inputs.items():
        tensor = given.tensor
        if not tensor.below or name not in block or block[name].size == 0:
            continue
        values, (limit, origin) = block[name], job.sizes[tensor.below]
        lowest, highest = int(values.min()), int(values.max())
        if highest < limit and (lowest >= 0 or tensor.padded):
            continue
        hint = ". The values look 1-based: subtract 1" if highest == limit and (lowest >= 1 or tensor.padded) else ""
        bad = values >= limit if tensor.padded else (values >= limit) | (values < 0)
        refuse_first(job, block, name, bad, f", outside [0, {limit}), where {limit} is {origin}{hint}")


def refuse(plan: Plan, block: Block, item: int) -> NoReturn:
    """Say why a kernel turned an item of this block down."""
    for given in plan.inputs.values():
        if given.source.nbytes and given.tensor.name in block:
            given.source.verify()  # damage is the better explanation
    check_ranges(plan, block)
    plan.job.operator.explain(plan.job, block, item)
    raise plan.job.refusal(f"the input changed while it was read, near row {block.rows.start + item}")
