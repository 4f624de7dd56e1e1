"""Cuts a job into blocks that fit the memory budget, by the roles of its tensors."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial

from opcli.engine.offsets import Offsets
from opcli.engine.plan import Plan
from opcli.host import Array, memory
from opcli.ops.declare import Role
from opcli.ops.job import Block

IN_FLIGHT = 2  # blocks: while one is computed, the next one's inputs are read and the last one's outputs written


def _bytes_for_one(plan: Plan, role: Role) -> int:
    layouts = [plan.layout(tensor) for tensor in plan.outputs if tensor.role is role]
    written = sum(layout.width * layout.dtype.itemsize for layout in layouts)
    return written + sum(given.row_bytes for given in plan.read(role).values())


def cut(plan: Plan) -> Iterator[Block]:
    budget = plan.request.memory // IN_FLIGHT
    row_bytes = max(_bytes_for_one(plan, Role.ROW) + plan.job.scratch, 1)
    sequence_bytes = _bytes_for_one(plan, Role.SEQUENCE) + 8
    if plan.rows or plan.by_sequence:
        memory.require(IN_FLIGHT * (row_bytes + sequence_bytes), "one row, which is the smallest block,")
    if plan.by_sequence:
        return _by_sequence(plan.lod[-1], budget, row_bytes, sequence_bytes)
    rows, step = plan.rows, max(budget // row_bytes, 1)
    return (Block(range(start, min(start + step, rows))) for start in range(0, rows, step))


def _by_sequence(level: Offsets, budget: int, row_bytes: int, sequence_bytes: int) -> Iterator[Block]:
    """A block ends where a sequence does, unless that one sequence alone is over the budget."""

    def cost(offsets: Array, stop: int) -> int:
        return int(offsets[stop]) * row_bytes + stop * sequence_bytes

    for first, offsets in level.windows(max(budget // 64, 1024)):
        s, row, cost_up_to = 0, int(offsets[0]), partial(cost, offsets)
        while s < len(offsets) - 1:
            limit = row * row_bytes + s * sequence_bytes + budget
            stop = max(bisect_right(range(len(offsets)), limit, s, key=cost_up_to) - 1, s + 1)
            end = min(int(offsets[stop]), row + max(budget // row_bytes, 1))
            continued, unfinished = row > offsets[s], end < offsets[stop]
            sequences, own = range(first + s, first + stop), offsets[s : stop + 1]
            yield Block(range(row, end), sequences, own, continued=bool(continued), unfinished=bool(unfinished))
            s, row = stop - bool(unfinished), end


def span(block: Block, role: Role) -> range:
    return block.rows if role is Role.ROW else block.sequences
