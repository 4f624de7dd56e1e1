"""Tables: held whole, cut down to the rows in use, or streamed in slabs; and their gradients written out again."""

import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opcli.engine import blocks
from opcli.engine.blocks import Bound
from opcli.engine.ranges import check_ranges
from opcli.host import Array, distinct, memory
from opcli.kernels.launch import Launcher
from opcli.kernels.tables import gather
from opcli.ops.declare import GRAD, Role
from opcli.ops.job import Block, Job, Slab
from opcli.ops.plan import Slot, Step
from opcli.storage.scratch import Scratch
from opcli.storage.sink import Sink
from opcli.storage.source import WINDOW, Access, Source
from opcli.storage.spelling import sparse_names

MASK_RATIO = 32  # a table this many times the size of the indices is still quicker to tick off than they are to sort
SLAB = 32 << 20  # bytes

_held: "weakref.WeakKeyDictionary[Source, dict[Any, Any]]" = weakref.WeakKeyDictionary()
"""Whole tables from files, which nothing can change, so that a batch loads and uploads its model once."""


def _used(rows: Array, height: int) -> Array:
    """The different values in [0, height), ascending."""
    if height <= MASK_RATIO * rows.size:
        used = np.zeros(height + 1, bool)
        used[np.clip(rows, -1, height)] = True
        return np.flatnonzero(used[:-1])
    rows = distinct(rows).astype(np.int64, copy=False)
    return rows[slice(*rows.searchsorted([0, height]))]


def _union(parts: list[Array], height: int) -> Array:
    filled = [part for part in parts if len(part)]
    return filled[0] if len(filled) == 1 else _used(np.concatenate(parts), height)


def narrowed(job: Job, indices: Iterator[Block]) -> Job:
    """The job with the rows of its tables that these blocks use."""
    height = next(slot.shape[0] for slot in job.plan.inputs.values() if slot.tensor.role is Role.TABLE)
    table_rows = job.plan.operator.table_rows
    assert table_rows
    found, waiting = [np.empty(0, np.int64)], 0
    for block in indices:
        check_ranges(
            job,
            block.holding(
                {name: each for name, each in block.items() if job.plan.inputs[name].tensor.role is Role.ROW}
            ),
        )
        found.append(_used(table_rows(job, block), height))
        waiting += len(found[-1])
        if waiting > 2 * len(found[0]):  # merging only when the list has doubled keeps the work near linear
            found, waiting = [_union(found, height)], 0
    return job._replace(table_rows=_union(found, height))


def take(launcher: Launcher, table: Any, rows: Array) -> Any:
    """Rows of a matrix that is where `launcher` can use it. A GPU's come widened."""
    if isinstance(table, np.ndarray):
        return table.take(rows, 0)
    return gather(launcher, table, np.float64 if table.itemsize == 8 else np.float32, launcher.put(rows))


class Whole:
    """A TILED tensor that is held, and its gradient."""

    is_whole = True

    def __init__(self, launcher: Launcher, values: Any, gradient: Slot | None) -> None:
        self.values, self.sums = values, launcher.zeros(values.shape, gradient.dtype) if gradient else None

    def slabs(self, summing: bool = False) -> Iterator[Slab]:
        yield Slab(0, self.values, self.sums)


class Streamed:
    """A TILED tensor that is read again for each sweep. Its gradient is summed in a scratch file."""

    is_whole = False

    def __init__(self, bound: Bound, name: str, gradient: Slot | None, folder: Path | None) -> None:
        self._bound, self._source, self._slot, self._gradient = (
            bound,
            bound.sources[name],
            bound.job.plan.inputs[name],
            gradient,
        )
        self._step = max(min(bound.request.memory // 2, SLAB) // max(blocks.row_bytes(self._slot, self._source), 1), 1)
        self._scratch = Scratch(name + GRAD, folder) if gradient else None

    def _offset(self, row: int) -> int:
        assert self._gradient
        return row * self._gradient.width * self._gradient.dtype.itemsize

    def _sums(self, start: int, stop: int) -> Array:
        assert self._gradient and self._scratch
        return self._scratch.read(self._offset(start), (stop - start, self._gradient.width), self._gradient.dtype)

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return (
            (start, min(start + self._step, self._source.rows)) for start in range(0, self._source.rows, self._step)
        )

    def slabs(self, summing: bool = False) -> Iterator[Slab]:
        for start, stop in self._ranges():
            rows = self._source.read(start, stop, Access(self._bound.request.thread_count))
            sums = self._sums(start, stop) if summing else None
            yield Slab(start, blocks.as_matrix(self._bound.job, self._slot, rows, start), sums)
            if self._scratch and summing:
                self._scratch.write(self._offset(start), sums)
        self._source.verify()

    def write_gradient(self, name: str, sink: Sink) -> None:
        for start, stop in self._ranges():
            sink.write(name, start, self._sums(start, stop))


def _whole(bound: Bound, name: str, launcher: Launcher) -> Any:
    source, key = bound.sources[name], (bound.job.plan.inputs[name].dtype, launcher.module)
    kept = _held.setdefault(source, {}) if source.files else {}
    if key not in kept:
        kept[key] = launcher.put(blocks.whole(bound, name))
    return kept[key]


def _load(bound: Bound, name: str, launcher: Launcher, folder: Path | None) -> Any:
    job, source, slot = bound.job, bound.sources[name], bound.job.plan.inputs[name]
    if slot.tensor.role is Role.TILED:
        gradient = job.plan.outputs.get(name + GRAD)
        is_held = (source.in_memory and source.dtype == slot.dtype) or source.rows * blocks.row_bytes(
            slot, source
        ) <= bound.request.memory
        if launcher.module == "cpu" and not is_held:
            return Streamed(bound, name, gradient, folder)
        return Whole(launcher, _whole(bound, name, launcher), gradient)
    if job.table_rows is None or slot.tensor.role is Role.WHOLE:
        return _whole(bound, name, launcher)
    if source.in_memory and not isinstance(source.read(0, 0), np.ndarray):
        return take(launcher, _whole(bound, name, launcher), job.table_rows)
    memory.require(
        len(job.table_rows) * blocks.row_bytes(slot, source),
        f"{source.label}, with the {len(job.table_rows):,} rows in use,",
    )
    taken = blocks.as_matrix(job, slot, source.take(job.table_rows, Access(bound.request.thread_count, scattered=True)))
    source.verify()
    return launcher.put(taken)


def load(bound: Bound, step: Step, launcher: Launcher, folder: Path | None) -> dict[str, Any]:
    """What a step reads that does not go by rows or by sequences."""
    for name, slot in step.writes.items():
        if slot.tensor.role is Role.TABLE and launcher.module == "cpu":
            hint = "" if bound.job.table_rows is not None else " (--is-sparse would keep only the rows in use)"
            memory.require(bound.job.rows_held(slot.shape[0]) * slot.width * slot.dtype.itemsize, name + hint)
    names = (name for name, slot in step.reads.items() if slot.tensor.role not in (Role.ROW, Role.SEQUENCE))
    return {name: _load(bound, name, launcher, folder) for name in names}


def write_gradient(job: Job, name: str, sums: Any, sink: Sink) -> None:
    """`sums` has a row for each row that is held."""
    rows, height = job.table_rows, job.plan.outputs[name].shape[0]
    if not sink.on_device or (rows is not None and name != job.plan.sparse):
        sums = np.asarray(sums)
    if rows is None or name == job.plan.sparse:
        sink.write(name, 0, sums)
        for part, values in zip(sparse_names(name), (rows, [height]), strict=True) if rows is not None else ():
            sink.write(part, 0, np.array(values, np.int64)[:, None])
        return
    table = Source(name, sink.layouts[name].shape, sums.dtype)
    table.gap = WINDOW // 256
    for begin, end in table.runs(rows):
        first = int(rows[begin])
        dense = np.zeros((rows[end - 1] + 1 - first, sums.shape[1]), sums.dtype)
        dense[rows[begin:end] - first] = sums[begin:end]
        sink.write(name, first, dense)
