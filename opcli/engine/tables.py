"""Tables: held whole or cut down to the rows in use, and their gradients written out again."""

from dataclasses import replace
from typing import Any

import numpy as np

from opcli.devices import Device
from opcli.engine import blocks
from opcli.engine.plan import Plan
from opcli.engine.ranges import check_ranges
from opcli.host import Array, distinct, memory
from opcli.ops.declare import Kind, Role, Tensor
from opcli.storage.sink import Sink
from opcli.storage.source import WINDOW, Source

MASK_RATIO = 32  # a table this many times the size of the indices is still quicker to tick off than they are to sort


def _used(rows: Array, height: int) -> Array:
    """The different values in [0, height), ascending."""
    if height <= MASK_RATIO * rows.size:
        used = np.zeros(height + 1, bool)
        used[np.clip(rows, -1, height)] = True
        return np.flatnonzero(used[:-1])
    rows = distinct(rows)
    return rows[slice(*np.searchsorted(rows, [0, height]))]


def _union(parts: list[Array], height: int) -> Array:
    filled = [part for part in parts if len(part)]
    return filled[0] if len(filled) == 1 else _used(np.concatenate(parts), height)


def narrow(plan: Plan) -> None:
    """Find the rows in use, if the gradient is to be sparse or a table is remote or over the budget."""
    job, tables = plan.job, plan.read(Role.TABLE).values()
    large = any(t.source.remote or (t.source.nbytes > plan.request.memory and not t.source.in_memory) for t in tables)
    if job.operator.table_rows is None or not (job.sparse or large):
        return
    height = next(iter(tables)).shape[0]
    whole = {name: given.whole(on_host=True) for name, given in plan.read(Role.WHOLE).items()}
    indices = {name: given for name, given in plan.read(Role.ROW).items() if given.tensor.kind is not Kind.FLOAT}
    found, waiting = [np.empty(0, np.int64)], 0
    for block in blocks.cut(plan):
        block.tensors = whole | {name: given.rows(block.rows) for name, given in indices.items()}
        block.starts = dict.fromkeys(indices, block.rows.start)
        check_ranges(plan, replace(block, tensors={name: block[name] for name in indices}))
        found.append(_used(job.operator.table_rows(job, block), height))
        waiting += len(found[-1])
        if waiting > 2 * len(found[0]):  # merging only when the list has doubled keeps the work near linear
            found, waiting = [_union(found, height)], 0
    job.table_rows = _union(found, height)


def load(plan: Plan) -> dict[str, Array]:
    job = plan.job
    for tensor in plan.outputs:
        if tensor.role is Role.TABLE:
            layout, rows = plan.layout(tensor), job.rows_held(tensor.shape.split()[0])
            hint = "" if job.table_rows is not None else " (--is-sparse would keep only the rows in use)"
            memory.require(rows * layout.width * layout.dtype.itemsize, tensor.name + hint)
    return {
        name: given.whole() if job.table_rows is None or given.tensor.role is Role.WHOLE else given.take(job.table_rows)
        for name, given in plan.read(Role.TABLE, Role.WHOLE).items()
    }


def write_gradient(plan: Plan, tensor: Tensor, sums: Any, sink: Sink, device: Device) -> None:
    """`sums` has a row for each row that is held."""
    rows, name = plan.job.table_rows, tensor.name
    if not sink.on_device or (rows is not None and not plan.is_sparse(tensor)):
        sums = device.fetch(sums)
    if rows is None:
        return sink.write(name, 0, sums)
    if plan.is_sparse(tensor):
        sink.write(name, 0, sums)
        sink.write(f"{name}@ROWS", 0, rows[:, None].copy())
        return sink.write(f"{name}@HEIGHT", 0, np.array([[plan.job[tensor.shape.split()[0]]]], np.int64))
    table = Source(name, sink.layouts[name].shape, sums.dtype)
    table.gap = WINDOW // 256
    for begin, end in table.runs(rows):
        first = int(rows[begin])
        dense = np.zeros((rows[end - 1] + 1 - first, sums.shape[1]), sums.dtype)
        dense[rows[begin:end] - first] = sums[begin:end]
        sink.write(name, first, dense)
