"""What a job must learn from its indices before its kernels run."""

from collections.abc import Iterable

import numpy as np

from opcli.engine.plan.program import Program
from opcli.host import Array, distinct
from opcli.ops import indices
from opcli.ops.indices import IndexBlocks
from opcli.ops.job import Job
from opcli.ops.tensors import GRAD

MASK_RATIO = 32  # a table this many times the size of the indices is still quicker to tick off than they are to sort


def with_labels(program: Program, job: Job, blocks: IndexBlocks) -> Job:
    """The job with its derived attributes, once its indices have passed the program's screens."""
    for screen in program.screens:
        screen(job, blocks)
    for name, derive in program.derived.items():
        if job.attrs[name] is None:
            job = job._replace(attrs={**job.attrs, name: derive(indices.first_labels(job, blocks))})
    return job


def _used(rows: Array, height: int) -> Array:
    """The different values in [0, height), ascending."""
    if height <= MASK_RATIO * rows.size:
        used = np.zeros(height + 1, bool)
        used[np.minimum(np.maximum(rows, -1), height)] = True
        return np.flatnonzero(used[:-1])
    rows = distinct(rows).astype(np.int64, copy=False)
    return rows[slice(*rows.searchsorted([0, height]))]


def _union(parts: list[Array], height: int) -> Array:
    filled = [part for part in parts if len(part)]
    return filled[0] if len(filled) == 1 else _used(np.concatenate(parts), height)


def with_table_rows(program: Program, job: Job, blocks: IndexBlocks, large: Iterable[str] = ()) -> Job:
    """The job with the rows in use of the `large` tables, of those with a sparse gradient, and of their companions."""
    gatherers = {name: slot.tensor.table.gathered_by for name, slot in program.inputs.items()}
    gatherers |= {name.removesuffix(GRAD): slot.tensor.table.gathered_by for name, slot in program.outputs.items()}
    chosen = (*large, *(name.removesuffix(GRAD) for name in program.sparse))
    heights = {gather: program.inputs[name].shape[0] for name in chosen if (gather := gatherers[name])}
    found = {gather: [np.empty(0, np.int64)] for gather in heights}
    for block in blocks() if heights else ():
        if indices.has_bad_index(job, block):
            indices.check_ranges(job, blocks)
        for gather, parts in found.items() if block.rows else ():
            parts.append(_used(gather(job, block), heights[gather]))
            if sum(map(len, parts[1:])) > 2 * len(parts[0]) or len(parts) > 256:  # so the work stays near linear
                parts[:] = [_union(parts, heights[gather])]
    rows = {gather: _union(parts, heights[gather]) for gather, parts in found.items()}
    return job._replace(table_rows={name: rows[gather] for name, gather in gatherers.items() if gather in rows})
