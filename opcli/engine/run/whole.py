"""A job on arrays, as one block."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from opcli.engine.plan.program import ROW, SEQUENCE, Program
from opcli.engine.run import results, survey, tables
from opcli.engine.run.blocks import as_matrix
from opcli.engine.run.runner import Runner
from opcli.kernels import Fault
from opcli.kernels.axes import moved_from_end
from opcli.kernels.launch import Launcher
from opcli.ops import indices
from opcli.ops.job import Block, Job
from opcli.ops.padding import on_host
from opcli.storage.arrays import ArraySink, copied_levels
from opcli.storage.offsets import evenly
from opcli.storage.spelling import sparse_names


def _indices(program: Program, job: Job, block: Block) -> Iterator[Block]:
    yield on_host(job, block.holding({name: block[name] for name in program.indices}))


def run_whole(
    program: Program, job: Job, arrays: Mapping[str, Any], lod: list[Any], launcher: Launcher
) -> dict[str, Any]:
    """`lod` has the offsets of each level, as int64."""
    rows = job.rows
    if program.by_sequence:
        given = Block(range(rows), range(job.sequences), lod[-1] if lod else evenly(job.sequences, job.lead[-1]))
    else:
        given = Block(range(rows))
    for name, slot in program.whole.reads.items():
        role = slot.tensor.role
        count = rows if role is ROW else job.sequences if role is SEQUENCE else slot.shape[0]
        given[name] = as_matrix(job, slot, arrays[name], count)
    if program.derived or program.screens:
        job = survey.with_labels(program, job, partial(_indices, program, job, given))
    finds_rows = program.sparse and (program.finds_rows or launcher.module != "cpu")
    if program.sparse and not finds_rows:
        job = survey.with_table_rows(program, job, partial(_indices, program, job, given))
    block = given
    if launcher.module != "cpu":
        block = given.holding(dict(zip(given, map(launcher.put, given.values()), strict=True)))
        block.offsets = launcher.put(block.offsets)
    elif program.grad and not finds_rows:
        tables.require_room(program, job)
    held = {}
    for name in program.tables:
        held[name] = tables.hold(job, name, block[name], launcher)
    runner = Runner(job, program.whole, launcher, held)
    found = {}
    try:
        runner.run(block)
        for name, slot in program.outputs.items():
            if name in block:
                is_matrix = len(slot.shape) == 1 and program.axes == 1
                found[name] = block[name] if is_matrix else block[name].reshape(job.shape(slot))
                if program.class_axis is not None and slot.tensor.role is ROW:
                    found[name] = moved_from_end(launcher, found[name], program.class_axis)
            if lod and slot.tensor.lod and (levels := lod[slot.tensor.lod]):
                found |= copied_levels(name, levels, launcher)
        if job.table_rows:
            sink = ArraySink(results.layouts(program, job, [], but=found), launcher)
            results.write_rest(program, job, [], runner.finish(), sink)
            found |= sink.arrays()
        elif program.has_rest:
            for name, [(_, values)] in runner.finish().items():
                if name in program.sparse:
                    row_numbers, height = sparse_names(name)
                    found[row_numbers], found[name] = values
                    found[height] = np.array(program.outputs[name].shape[0], np.int64)
                elif name in program.outputs:
                    found[name] = launcher.put(values).reshape(program.outputs[name].shape)
        launcher.wait()
    except Fault as fault:
        indices.refuse(job, partial(_indices, program, job, given), block, fault.item)
    return found
