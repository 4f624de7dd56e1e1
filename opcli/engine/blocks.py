"""Cuts a job into blocks that fit the memory budget, and reads them."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opcli.engine import padding
from opcli.engine.convert import convert
from opcli.engine.offsets import Level, Offsets
from opcli.engine.request import Request
from opcli.host import Array, Shape, memory
from opcli.ops.declare import Kind, Role
from opcli.ops.job import Block, Job
from opcli.ops.losses import SOFT_LABEL
from opcli.ops.plan import A_ROW_EACH_SEQUENCE, Slot, Step
from opcli.storage.source import Access, Source

IN_FLIGHT = 2  # blocks: while one is computed, the next one's inputs are read and the last one's outputs written
READ_AROUND = 128 << 10  # bytes that the system reads from a disk for one touched entry
INDEX_BUDGET = 32 << 20  # bytes, for the steps that look at indices alone


class Bound(NamedTuple):
    """A job with its data."""

    request: Request
    job: Job
    sources: Mapping[str, Source]
    """Each with its leading axes as one."""
    lod: list[Offsets]
    cuts: Level
    """What cuts the rows into sequences."""


def regular(lead: Shape) -> tuple[int, int]:
    """The sequences that leading axes make, and their length."""
    return math.prod(lead[:-1]), math.prod(lead[-1:])


def picks(job: Job, slot: Slot) -> float:
    """The entries of a row that are used."""
    if slot.picks == A_ROW_EACH_SEQUENCE:
        return slot.width * job.sequences / max(job.rows, 1)
    return slot.picks or slot.width


def as_matrix(job: Job, slot: Slot, rows: Any, start: int = 0) -> Any:
    hint = ""
    if slot.tensor.kind is Kind.MASK:
        hint = ", and a mask holds only 0 and 1"
    elif slot.tensor.target and SOFT_LABEL.name in job.attrs:
        hint = ". If these are soft labels, give --soft-label"
    return convert(rows.reshape(len(rows), slot.width), slot.dtype, slot.label, job.shape(slot), start, hint)


def row_bytes(slot: Slot, source: Source) -> int:
    """In flight, with the copies that a decoding or a conversion makes."""
    return (
        source.row_bytes * (1 if source.is_direct else 2)
        + (source.dtype != slot.dtype) * slot.width * slot.dtype.itemsize
    )


def cut(bound: Bound, step: Step, budget: int, scratch: int) -> Iterator[Block]:
    def bytes_for_one(role: Role) -> int:
        read = sum(
            row_bytes(slot, bound.sources[name]) for name, slot in step.reads.items() if slot.tensor.role is role
        )
        return read + sum(slot.width * slot.dtype.itemsize for slot in step.writes.values() if slot.tensor.role is role)

    job, each_row, each_sequence = (
        bound.job,
        max(bytes_for_one(Role.ROW) + scratch, 1),
        bytes_for_one(Role.SEQUENCE) + 8,
    )
    if job.rows or job.plan.by_sequence:
        memory.require(IN_FLIGHT * (each_row + each_sequence), "one row, which is the smallest block,")
    if job.plan.by_sequence:
        yield from _by_sequence(bound.cuts, budget // IN_FLIGHT, each_row, each_sequence)
        return
    rows = max(budget // IN_FLIGHT // each_row, 1)
    for start in range(0, job.rows, rows):
        block = Block()
        block.rows = range(start, min(start + rows, job.rows))
        yield block


def _by_sequence(level: Level, budget: int, each_row: int, each_sequence: int) -> Iterator[Block]:
    """A block ends where a sequence does, unless that one sequence alone is over the budget."""

    def cost(offsets: Array, stop: int) -> int:
        return int(offsets[stop]) * each_row + stop * each_sequence

    for first, offsets in level.windows(max(budget // 64, 1024)):
        s, row, cost_up_to = 0, int(offsets[0]), partial(cost, offsets)
        while s < len(offsets) - 1:
            limit = row * each_row + s * each_sequence + budget
            stop = max(bisect_right(range(len(offsets)), limit, s, key=cost_up_to) - 1, s + 1)
            end, block = min(int(offsets[stop]), row + max(budget // each_row, 1)), Block()
            block.rows, block.sequences, block.offsets = (
                range(row, end),
                range(first + s, first + stop),
                offsets[s : stop + 1],
            )
            block.continued, block.unfinished = bool(row > offsets[s]), bool(end < offsets[stop])
            s, row = stop - block.unfinished, end
            yield block
            del block


def read(bound: Bound, step: Step, block: Block) -> Block:
    """Fill in the tensors that go by rows or by sequences."""
    job = bound.job
    for name, slot in step.reads.items():
        if slot.tensor.role in (Role.ROW, Role.SEQUENCE):
            source, span = bound.sources[name], block.span(slot.tensor.role)
            stop = min(span.stop + padding.looks_ahead(job, slot), source.rows)
            access = Access(bound.request.thread_count, source.row_bytes > picks(job, slot) * READ_AROUND)
            block[name] = as_matrix(job, slot, source.read(span.start, stop, access), span.start)
    return block


def whole(bound: Bound, name: str) -> Any:
    slot, source = bound.job.plan.inputs[name], bound.sources[name]
    if not (source.in_memory and source.dtype == slot.dtype):
        memory.require(source.rows * row_bytes(slot, source), f"{source.label}, which is held whole,")
    matrix = as_matrix(bound.job, slot, source.read(0, source.rows, Access(bound.request.thread_count)))
    source.verify()
    return matrix


def of_indices(bound: Bound) -> Iterator[Block]:
    """Blocks on the host that hold only the indices and the mask, and a loss's targets."""
    reads = {
        name: slot
        for name, slot in bound.job.plan.steps[-1].reads.items()
        if name in bound.sources and slot.tensor.kind is not Kind.FLOAT
    }
    step = Step("", {name: slot for name, slot in reads.items() if slot.tensor.role is Role.ROW}, {})
    held = {name: np.asarray(whole(bound, name)) for name, slot in reads.items() if slot.tensor.role is Role.WHOLE}
    for block in cut(bound, step, min(bound.request.memory, INDEX_BUDGET), bound.job.plan.scratch):
        yield padding.on_host(bound.job, block.holding(read(bound, step, block) | held))
