"""A job on arrays, as one block."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opcli.engine.plan.program import ROW, SEQUENCE, Program
from opcli.engine.run import results, survey, tables
from opcli.engine.run.blocks import as_matrix
from opcli.engine.run.runner import Runner
from opcli.kernels import Fault
from opcli.kernels.launch import Launcher
from opcli.ops import indices
from opcli.ops.job import Block, Job
from opcli.ops.padding import on_host
from opcli.storage.arrays import ArraySink
from opcli.storage.offsets import Held


def run_whole(
    program: Program, job: Job, arrays: Mapping[str, Any], lod: list[Any], launcher: Launcher, reads_labels: bool
) -> dict[str, Any]:
    """`lod` has the offsets of each level, as int64."""
    rows = job.rows
    given = Block.of(range(rows))
    if program.by_sequence:
        given.sequences = range(job.sequences)
        given.offsets = lod[-1] if lod else np.arange(job.sequences + 1) * job.lead[-1]
    for name, slot in program.whole.reads.items():
        role = slot.tensor.role
        count = rows if role is ROW else job.sequences if role is SEQUENCE else slot.shape[0]
        given[name] = as_matrix(job, slot, arrays[name], count)

    def index_blocks() -> Iterator[Block]:
        yield on_host(job, given.holding({name: given[name] for name in program.indices}))

    if reads_labels:
        job = survey.with_labels(program, job, index_blocks)
    if program.sparse:
        job = survey.with_table_rows(program, job, index_blocks)
    if launcher.module == "cpu":
        block = given.holding(given)
        if program.tables:
            tables.require_room(program, job)
    else:
        block = given.holding({name: launcher.put(matrix) for name, matrix in given.items()})
        block.offsets = launcher.put(block.offsets)
    held = {name: tables.hold(job, name, block[name], launcher) for name in program.tables if name in block}
    runner = Runner(job, program.whole, launcher, held)
    try:
        runner.run(block)
        found = {name: block[name].reshape(job.shape(slot)) for name, slot in program.outputs.items() if name in block}
        if program.has_rest:
            levels = list(map(Held, lod))
            layouts = results.layouts(program, job, levels)
            sink = ArraySink({name: layout for name, layout in layouts.items() if name not in found}, launcher)
            results.write_rest(program, job, levels, runner.finish(), sink)
            found |= sink.arrays()
        launcher.wait()
    except Fault as fault:
        indices.refuse(job, index_blocks, block, fault.item)
    return found
