"""A kept plan, run on arrays that kernels can take as they are, as one block.

It checks the data as any run does. Whatever does not fit, or is wrong with the shapes or the offsets, is left to the
general path, which words the refusal.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opcli.engine import labels, outputs, padding, tables
from opcli.engine.blocks import regular
from opcli.engine.convert import INT64
from opcli.engine.prepare import Prepared
from opcli.host import DType, Shape, memory
from opcli.kernels import Fault
from opcli.kernels.launch import Launcher, Threads
from opcli.kernels.primitives import Matrix
from opcli.ops.declare import GRAD, Kind, Role
from opcli.ops.job import Block, Job
from opcli.storage.arrays import ArraySink
from opcli.storage.spelling import Form, level_name

MOST_SCRATCH = 4 << 30  # bytes; a job that needs more is cut into blocks
ROW, SEQUENCE = Role.ROW, Role.SEQUENCE


class Expected(NamedTuple):
    """An array of the call."""

    key: str
    name: str
    role: Role
    dtype: DType
    tail: Shape
    """Its shape, after the axes that count rows or sequences."""
    width: int


def check_offset(i: int, offsets: Matrix, total: int) -> bool:
    return (
        offsets[i] < (offsets[i - 1] if i else 0)
        or (i == 0 and offsets[0] != 0)
        or (i == len(offsets) - 1 and offsets[i] != total)
    )


class Direct:
    def __init__(self, prepared: Prepared, expected: list[Expected], levels: list[str], unused: list[str]) -> None:
        self.plan = plan = prepared.bound.job.plan
        self.expected, self.levels, self.unused = expected, levels, unused
        self.cpu, self.is_for_gpu = Threads(prepared.bound.request.threads), prepared.bound.request.device == "gpu"
        self.ones = plan.inputs[plan.operator.incoming.name] if prepared.bound.request.grad_ones else None
        self.looks_at_labels = labels.may_be_one_hot(plan) or bool(plan.derived)
        self.tables = [name for name, slot in plan.inputs.items() if slot.tensor.role in (Role.TABLE, Role.TILED)]
        self.sliced = [
            [(name, slot) for name, slot in step.writes.items() if slot.tensor.role in (ROW, SEQUENCE)]
            for step in plan.steps
        ]
        self.has_rest = len(self.sliced[-1]) < len(plan.outputs)
        self.inherited = list(outputs.inherited(prepared.bound.job, levels).items())
        self.row_bytes = plan.scratch + sum(
            slot.width * slot.dtype.itemsize for slot in plan.outputs.values() if slot.tensor.role is ROW
        )

    @staticmethod
    def of(prepared: Prepared, tensors: Mapping[str, Any], unused: list[str]) -> "Direct | None":
        """None if the plan depends on the data, or if something had to be done to an array first."""
        bound, members = prepared.bound, prepared.members
        job, plan, expected = bound.job, bound.job.plan, []
        if any(slot.tensor.shape == "*" for slot in plan.inputs.values()) or job.found is not None or job.rows >= 2**31:
            return None
        levels = [level_name(plan.operator.inputs[0].name, at) for at in range(plan.levels)]
        if any(name not in members for name in (*prepared.stored, *levels)) or any(
            level.form is not Form.OFFSETS for level in bound.lod
        ):
            return None
        for name, source in prepared.stored.items():
            slot = plan.inputs[name]
            front = job.shape(slot)[: len(job.shape(slot)) - len(slot.shape)]
            if (
                source.shape[: len(front)] != front
                or source.shape[0:1] != job.shape(slot)[0:1]
                or not source.shape
                or getattr(tensors[members[name].name], "dtype", None) != slot.dtype
            ):
                return None
            expected.append(
                Expected(members[name].name, name, slot.tensor.role, slot.dtype, source.shape[len(front) :], slot.width)
            )
        # A kept plan would not notice a change in an attribute that is given among the tensors.
        if {member.name for member in members.values()} | set(prepared.unused_tensors) != set(tensors):
            return None
        return Direct(prepared, expected, [members[name].name for name in levels], unused)

    def run(self, tensors: Mapping[str, Any], late: Mapping[str, Any], resident: Any) -> dict[str, Any] | None:
        """`resident` is the launcher for the tensors' GPU, if they are on one."""
        if resident is None:
            return None if self.is_for_gpu else self._run(tensors, late, self.cpu, np.ndarray)
        with resident.driver:
            try:
                return self._run(tensors, late, resident, resident.array_type)
            except MemoryError:
                return None

    def _block(self, tensors: Mapping[str, Any], kind: Any, sequences: int | None) -> tuple[Block, Shape] | None:
        """The arrays as matrices, and the leading axes; or None if one is not as planned."""
        block, axes, lead, rows = Block(), self.plan.axes, None, 0
        for key, name, role, dtype, tail, width in self.expected:
            array: Any = tensors[key]
            if (
                type(array) is not kind
                or array.dtype != dtype
                or (kind is np.ndarray and array.flags.num & 0x101 != 0x101)
            ):
                return None  # the two flags are C order and alignment
            shape = array.shape
            if role is ROW:
                if lead is None:
                    rows = math.prod(lead := shape[:axes])
                if shape != lead + tail or len(lead) != axes:
                    return None
                block[name] = array if axes == 1 and len(shape) == 2 else array.reshape(rows, width)
            elif shape != (tail if role is not SEQUENCE else (lead[0] if sequences is None else sequences, *tail)):  # type: ignore[index]
                return None
            else:
                block[name] = array if len(shape) == 2 else array.reshape(shape[0], width)
        block.rows = range(rows)
        return (block, lead) if lead and 0 < rows < 2**31 and rows * self.row_bytes < MOST_SCRATCH else None

    def _indices(self, job: Job, block: Block) -> Any:
        wanted = {
            name: block[name]
            for name, slot in self.plan.inputs.items()
            if slot.tensor.kind is not Kind.FLOAT and slot.tensor.role is not SEQUENCE
        }
        return iter([padding.on_host(job, block.holding(wanted))])

    def _run(
        self, tensors: Mapping[str, Any], late: Mapping[str, Any], launcher: Launcher, kind: type
    ) -> dict[str, Any] | None:
        plan, lod = self.plan, [tensors[key] for key in self.levels]
        for level in lod:
            if type(level) not in (kind, np.ndarray) or level.dtype != INT64 or level.ndim != 1 or len(level) < 2:
                return None
        if (found := self._block(tensors, kind, len(lod[-1]) - 1 if lod else None)) is None:
            return None
        (block, lead), attrs = found, plan.attrs
        if plan.derived:
            attrs = {**attrs, **dict.fromkeys(plan.derived), **late}
            if any(value is not None and (type(value) is not int or abs(value) >= 2**63) for value in late.values()):
                return None
        job = Job(plan, lead, len(lod[-1]) - 1 if lod else regular(lead)[0], attrs)
        try:
            total = len(block.rows)
            for at in reversed(range(len(lod))):
                level = lod[at] = np.ascontiguousarray(lod[at]) if type(lod[at]) is np.ndarray else lod[at]
                (self.cpu if type(level) is np.ndarray else launcher).run(check_offset, len(level), 8, level, total)
                total = len(level) - 1
            if plan.by_sequence:
                block.sequences = range(job.sequences)
                block.offsets = launcher.put(lod[-1] if lod else np.arange(0, len(block.rows) + 1, lead[-1]))
            results = self._compute(job, block, launcher)
            for name, key in self.inherited:
                launcher.write(results.setdefault(name, launcher.empty(tensors[key].shape, INT64)), tensors[key])
        except Fault:
            results = None
        finally:
            try:
                launcher.wait()
            except Fault:
                results = None
        return results

    def _compute(self, job: Job, block: Block, launcher: Launcher) -> dict[str, Any]:
        plan, rows = self.plan, len(block.rows)
        if self.looks_at_labels:
            job = labels.settle(job, lambda: self._indices(job, block))
        if plan.sparse:
            job = tables.narrowed(job, self._indices(job, block))
        for name in self.tables:
            if plan.inputs[name].tensor.role is Role.TILED:
                block[name] = tables.Whole(launcher, block[name], plan.outputs.get(name + GRAD))
            elif job.table_rows is not None and any(name in step.reads for step in plan.steps):
                block[name] = tables.take(launcher, block[name], job.table_rows)
        if self.ones:
            count = rows if self.ones.tensor.role is ROW else job.sequences
            block[self.ones.tensor.name] = launcher.put(np.ones((count, self.ones.width), plan.dtype))
        if rows * self.row_bytes > memory.SMALL and launcher is self.cpu:
            memory.require(rows * self.row_bytes, "the result")
        for step, sliced in zip(plan.steps, self.sliced, strict=True):
            own = (
                block
                if len(block) == len(step.reads) and len(plan.steps) == 1
                else block.holding({name: block[name] for name in step.reads})
            )
            for name, slot in sliced:
                shape = rows if slot.tensor.role is ROW else job.sequences, slot.width
                block[name] = own[name] = (launcher.zeros if slot.picks else launcher.empty)(shape, slot.dtype)
            kernels = outputs.open_pass(job, step, launcher)
            kernels(own)
        results = {
            name: block[name]
            if len(slot.shape) == 1 and (plan.axes == 1 or slot.tensor.role is SEQUENCE)
            else block[name].reshape(job.shape(slot))
            for name, slot in sliced
        }
        if self.has_rest:
            rest = {name: layout for name, layout in outputs.layouts(job, ()).items() if name not in results}
            outputs.write_rest(job, kernels.finish(), block, sink := ArraySink(rest, launcher))
            results |= sink.arrays()
        return results
