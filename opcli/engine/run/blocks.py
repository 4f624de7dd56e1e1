"""Cuts a job into blocks that fit the memory budget, and reads them."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opcli.engine.plan.program import ROW, SEQUENCE, Program, Sweep
from opcli.engine.request import Request
from opcli.host import Array, memory
from opcli.ops.job import Block, Job
from opcli.ops.padding import on_host
from opcli.ops.plan import Slot
from opcli.ops.specs import A_ROW_EACH_SEQUENCE
from opcli.ops.tensors import Kind, Role
from opcli.storage.convert import convert, copied, is_usable
from opcli.storage.offsets import Offsets, Regular, Sequences
from opcli.storage.source import Access, Source

IN_FLIGHT = 2  # blocks: while one is computed, the next one's inputs are read and the last one's outputs written
READ_AROUND = 128 << 10  # bytes that the system reads from a disk for one touched entry
INDEX_BUDGET = 32 << 20  # bytes, for the steps that look at indices alone


class Bound(NamedTuple):
    """A job with its data."""

    request: Request
    program: Program
    job: Job
    sources: Mapping[str, Source]
    """The inputs, each with its leading axes as one."""
    lod: list[Offsets]

    @staticmethod
    def of(request: Request, program: Program, job: Job, stored: Mapping[str, Source], lod: list[Offsets]) -> "Bound":
        sources = {name: source.merged(program.row_axes(name)) for name, source in stored.items()}
        return Bound(request, program, job, sources, lod)

    @property
    def cuts(self) -> Sequences:
        """What cuts the rows into sequences."""
        return self.lod[-1] if self.lod else Regular(self.job.sequences, math.prod(self.job.lead[-1:]))


def picks(job: Job, slot: Slot) -> float:
    """The entries of a row that are used."""
    if slot.picks == A_ROW_EACH_SEQUENCE:
        return slot.width * job.sequences / max(job.rows, 1)
    return slot.picks or slot.width


def as_matrix(job: Job, slot: Slot, rows: Any, count: int, start: int = 0) -> Any:
    """`count` rows of an input, from row `start` on, as kernels take them."""
    matrix = rows if rows.shape == (count, slot.width) else rows.reshape(count, slot.width)
    if is_usable(matrix, slot.dtype):
        return matrix
    if matrix.dtype == slot.dtype:  # as for the gradient of a sum, which autograd gives with strides of 0
        return copied(matrix, slot.dtype)
    hint = job.plan.operator.or_soft_labels(". If these are soft labels, give ") if slot.tensor.target else ()
    hint = (", and a mask holds only 0 and 1",) if slot.tensor.kind is Kind.MASK else hint
    shape = job.as_stored(slot, job.shape(slot)) if slot.width == 1 else job.shape(slot)
    return convert(matrix, slot.dtype, slot.label, shape, start, hint)


def read_rows(bound: Bound, name: str, rows: range, scattered: bool = False) -> Any:
    values = bound.sources[name].read(rows.start, rows.stop, Access(bound.request.thread_count, scattered))
    return as_matrix(bound.job, bound.program.slots[name], values, len(rows), rows.start)


def row_bytes(slot: Slot, source: Source | None = None) -> int:
    """The bytes of a row in flight, with the copies that a decoding or a conversion makes."""
    own = slot.width * slot.dtype.itemsize
    if source is None:
        return own
    return source.row_bytes * (1 if source.is_direct else 2) + (0 if source.dtype == slot.dtype else own)


def item_bytes(program: Program, sweep: Sweep, sources: Mapping[str, Source]) -> tuple[int, int]:
    """What a row and a sequence take of the budget."""
    sizes = [
        (slot.tensor.role, row_bytes(slot, sources.get(name)))
        for name, slot in (*sweep.reads.items(), *sweep.writes.items())
    ]
    each_row, each_sequence = (sum(size for role, size in sizes if role is wanted) for wanted in (ROW, SEQUENCE))
    return IN_FLIGHT * max(each_row + program.scratch, 1), IN_FLIGHT * (each_sequence + 8)


def cut(bound: Bound, sweep: Sweep, sequences: range | None = None, most_bytes: int = 2**63) -> Iterator[Block]:
    """Blocks without tensors, for all the job or for some of its sequences."""
    job = bound.job
    program = bound.program
    budget = min(bound.request.memory, most_bytes)
    each_row, each_sequence = item_bytes(program, sweep, bound.sources)
    if job.rows or program.by_sequence:
        memory.require(each_row + each_sequence, "one row, which is the smallest block,")
    each_row = max(each_row, budget // program.most_rows)
    most = max(budget // each_row, 1)
    if not program.by_sequence:
        yield from (Block(range(start, min(start + most, job.rows))) for start in range(0, job.rows, most))
        return

    def cost(offsets: Array, stop: int) -> int:
        return int(offsets[stop]) * each_row + stop * each_sequence

    # A block ends where a sequence does, unless that one sequence alone is over the budget.
    for first, offsets in bound.cuts.windows(max(budget // 128, 1024), sequences):
        at = 0
        row = int(offsets[0])
        while at < len(offsets) - 1:
            limit = row * each_row + at * each_sequence + budget
            stop = max(bisect_right(range(len(offsets)), limit, at, key=partial(cost, offsets)) - 1, at + 1)
            end = min(int(offsets[stop]), row + most)
            unfinished = bool(end < offsets[stop])
            block = Block(range(row, end), range(first + at, first + stop), offsets[at : stop + 1])
            block.continued = bool(row > offsets[at])
            block.unfinished = unfinished
            yield block
            del block  # with its tensors
            at = stop - 1 if unfinished else stop
            row = end


def read(bound: Bound, sweep: Sweep, block: Block) -> Block:
    """Fill in the tensors that go by rows or by sequences."""
    for name, slot in sweep.reads.items():
        if slot.tensor.role in (ROW, SEQUENCE):
            source = bound.sources[name]
            span = block.span(slot.tensor.role)
            rows = range(span.start, min(span.stop + 1, source.rows)) if slot.ahead else span
            block[name] = read_rows(bound, name, rows, source.row_bytes > picks(bound.job, slot) * READ_AROUND)
    return block


def whole(bound: Bound, name: str) -> Any:
    slot = bound.program.slots[name]
    source = bound.sources[name]
    if not (source.in_memory and source.dtype == slot.dtype):
        memory.require(source.rows * row_bytes(slot, source), f"{source.label}, which is held whole,")
    matrix = read_rows(bound, name, range(source.rows))
    source.verify()
    return matrix


def of_indices(bound: Bound) -> Iterator[Block]:
    """Blocks on the host that hold only the indices and the mask, and a loss's targets."""
    sweep = Sweep((), bound.program.indices, {})
    held = {
        name: np.asarray(whole(bound, name)) for name, slot in sweep.reads.items() if slot.tensor.role is Role.WHOLE
    }
    for block in cut(bound, sweep, most_bytes=INDEX_BUDGET):
        yield on_host(bound.job, block.holding(read(bound, sweep, block) | held))
