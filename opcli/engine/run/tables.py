"""Tables as passes get them: held whole, cut down to the rows in use, or streamed in slabs."""

import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opcli.engine.plan.program import ROW, SEQUENCE, Program, Sweep
from opcli.engine.run import blocks, survey
from opcli.engine.run.blocks import Bound
from opcli.engine.run.runner import Slabs
from opcli.errors import Option, Words
from opcli.host import Array, memory
from opcli.kernels.launch import Launcher
from opcli.kernels.tables import gather
from opcli.ops.declare import SPARSE
from opcli.ops.job import Job, Slab, Tiled
from opcli.ops.plan import Slot
from opcli.ops.tensors import GRAD, Role
from opcli.storage.scratch import Scratch
from opcli.storage.source import Access, Source

SLAB = 32 << 20  # bytes

_held: "weakref.WeakKeyDictionary[Source, dict[Any, Any]]" = weakref.WeakKeyDictionary()
"""Whole tables from files, which nothing can change, so that a batch loads and uploads its model once."""


class Whole(Tiled):
    """A TILED tensor that is held, and its gradient."""

    is_whole = True

    def __init__(self, launcher: Launcher, values: Any, gradient: Slot | None) -> None:
        self._values = values
        self._sums = launcher.zeros(values.shape, gradient.dtype) if gradient else None

    def slabs(self, summing: bool = False) -> Iterator[Slab]:
        yield Slab(0, self._values, self._sums)

    def gradient(self) -> Slabs:
        return [(0, self._sums)]


class Streamed(Tiled):
    """A TILED tensor that is read again for each sweep. Its gradient is summed in a scratch file."""

    is_whole = False

    def __init__(self, bound: Bound, name: str, step: int, folder: Path | None) -> None:
        self._bound = bound
        self._name = name
        height = bound.sources[name].rows
        self._ranges = [range(start, min(start + step, height)) for start in range(0, height, step)]
        self._scratch = Scratch(name + GRAD, folder) if name + GRAD in bound.program.outputs else None

    def _sums(self, rows: range) -> tuple[int, Array]:
        """Where these rows of the gradient lie, and a copy of them."""
        assert self._scratch
        slot = self._bound.program.outputs[self._name + GRAD]
        offset = rows.start * blocks.row_bytes(slot)
        return offset, self._scratch.read(offset, (len(rows), slot.width), slot.dtype)

    def slabs(self, summing: bool = False) -> Iterator[Slab]:
        for rows in self._ranges:
            offset, sums = self._sums(rows) if summing and self._scratch else (0, None)
            yield Slab(rows.start, blocks.read_rows(self._bound, self._name, rows), sums)
            if self._scratch and sums is not None:
                self._scratch.write(offset, sums)
        self._bound.sources[self._name].verify()

    def gradient(self) -> Slabs:
        return ((rows.start, self._sums(rows)[1]) for rows in self._ranges)


def hold(job: Job, name: str, matrix: Any, launcher: Launcher) -> Any:
    """A whole table that is on the launcher's device, as passes take it."""
    if job.plan.inputs[name].tensor.role is Role.TILED:
        return Whole(launcher, matrix, job.plan.outputs.get(name + GRAD))
    if (rows := job.table_rows.get(name)) is None:
        return matrix
    return gather(launcher, matrix, matrix.dtype, launcher.put(rows))


def require_room(program: Program, job: Job) -> None:
    """Refuse a gradient that is summed in the host's memory and does not fit there."""
    for name, slot in program.outputs.items():
        if slot.tensor.role is Role.TABLE:
            table = name.removesuffix(GRAD)
            hint: tuple[Words, ...] = " (", Option(SPARSE.name, True), " would keep only the rows in use)"
            is_dense = slot.tensor.table.sparse and table not in job.table_rows
            memory.require(job.rows_held(table) * blocks.row_bytes(slot), name, *(hint if is_dense else ()))


def narrowed(bound: Bound) -> Bound:
    """With the rows in use of each table that is remote, that is over the budget, or whose gradient is."""
    program = bound.program
    budget = bound.request.memory

    def is_large(name: str, source: Source) -> bool:
        gradient = program.outputs.get(name + GRAD)
        size = max(
            source.nbytes if name in program.whole.reads else 0,
            source.rows * blocks.row_bytes(gradient) if gradient else 0,
        )
        return source.remote or (size > budget and not source.in_memory)

    large = [name for name, source in bound.sources.items() if is_large(name, source)]
    return bound._replace(job=survey.with_table_rows(program, bound.job, lambda: blocks.of_indices(bound), large))


def _slab_rows(bound: Bound, name: str) -> int | None:
    """The rows of a slab, or None if the table is held. Tables that share their first axis are treated alike."""
    inputs = bound.program.inputs
    axis = inputs[name].tensor.shape.split()[0]
    group = [
        (slot, bound.sources[each])
        for each, slot in inputs.items()
        if slot.tensor.role is Role.TILED and slot.tensor.shape.split()[0] == axis
    ]
    size = sum(
        blocks.row_bytes(slot, source)
        for slot, source in group
        if not (source.in_memory and source.dtype == slot.dtype)
    )
    if size * bound.sources[name].rows <= bound.request.memory:
        return None
    return max(min(bound.request.memory // 2, SLAB) // size, 1)


def _load(bound: Bound, name: str, launcher: Launcher, folder: Path | None) -> Any:
    job = bound.job
    source = bound.sources[name]
    slot = bound.program.inputs[name]
    if slot.tensor.role is Role.TILED and launcher.module == "cpu" and (step := _slab_rows(bound, name)):
        return Streamed(bound, name, step, folder)
    rows = job.table_rows.get(name)
    if rows is None or (source.in_memory and not isinstance(source.read(0, 0), np.ndarray)):
        kept = _held.setdefault(source, {}) if source.files else {}
        if (key := (slot.dtype, launcher.module)) not in kept:
            kept[key] = launcher.put(blocks.whole(bound, name))
        return hold(job, name, kept[key], launcher)
    memory.require(len(rows) * blocks.row_bytes(slot, source), f"{source.label}, with the {len(rows):,} rows in use,")
    taken = source.take(rows, Access(bound.request.thread_count, scattered=True))
    source.verify()
    return launcher.put(blocks.as_matrix(job, slot, taken, len(rows)))


def load(bound: Bound, sweep: Sweep, launcher: Launcher, folder: Path | None) -> dict[str, Any]:
    """What a sweep reads that does not go by rows or by sequences."""
    if launcher.module == "cpu":
        require_room(bound.program, bound.job)
    names = (name for name, slot in sweep.reads.items() if slot.tensor.role not in (ROW, SEQUENCE))
    return {name: _load(bound, name, launcher, folder) for name in names}
