"""The shapes of a job's results, and the writing of those that no block holds."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from opcli.engine.plan.program import ROW, Program
from opcli.engine.run.blocks import Bound
from opcli.engine.run.runner import Slabs
from opcli.ops.job import Job
from opcli.ops.plan import Slot
from opcli.ops.tensors import GRAD, Role
from opcli.storage.offsets import Sequences
from opcli.storage.sink import Layout, Ragged, Result, RowSparse, Sink, spelt_out


def layout(job: Job, slot: Slot) -> Layout:
    """A result whose classes are not last has no rows to speak of, so it is laid out by entries."""
    if job.is_moved(slot):
        return Layout(job.as_stored(slot, job.shape(slot)), slot.dtype, axes=len(job.lead) + 1)
    axes = len(job.lead) if slot.tensor.role is ROW else 1
    return Layout(job.shape(slot), slot.dtype, bool(slot.picks) or slot.tensor.role is Role.TABLE, axes)


def held_layout(job: Job, name: str) -> Layout:
    """The layout of a table's gradient with only the rows that are held."""
    slot = job.plan.outputs[name]
    return Layout((job.rows_held(name.removesuffix(GRAD)), *slot.shape[1:]), slot.dtype)


def layouts(program: Program, job: Job, lod: Sequence[Sequences], but: Container[str] = ()) -> dict[str, Layout]:
    """The results, by the names that they are stored under. Those in `but` are left out."""
    results: dict[str, Result] = {}
    for name, slot in program.outputs.items():
        if name in program.sparse:
            results[name] = RowSparse(held_layout(job, name))
        elif name not in but:
            levels = lod[slot.tensor.lod] if slot.tensor.lod else []
            results[name] = Ragged(layout(job, slot), [level.sequences for level in levels])
    return spelt_out(results)


def layouts_of(bound: Bound) -> dict[str, Layout]:
    return layouts(bound.program, bound.job, bound.lod)


def write_rest(program: Program, job: Job, lod: Sequence[Sequences], finished: Mapping[str, Slabs], sink: Sink) -> None:
    for name, slot in program.outputs.items():
        if slot.tensor.lod and lod:
            sink.write_levels(name, lod[slot.tensor.lod])
    for name, slabs in finished.items() if sink.layouts else ():
        rows = job.table_rows.get(name.removesuffix(GRAD))
        if name in program.sparse and rows is not None:
            sink.write_row_numbers(name, rows, program.outputs[name].shape[0])
        for first, values in slabs:
            if rows is None or name in program.sparse:
                sink.write(name, first, values if sink.on_device else np.asarray(values))
            else:
                sink.scatter(name, rows[first : first + len(values)], np.asarray(values))
