"""What a job writes, and the passes that compute it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from opcli.engine import tables
from opcli.engine.convert import INT64
from opcli.engine.padding import Padded
from opcli.errors import InputError
from opcli.kernels.launch import Launcher
from opcli.ops.declare import GRAD, Role
from opcli.ops.job import Job, Pass
from opcli.ops.plan import Slot, Step
from opcli.storage.sink import Layout, Sink
from opcli.storage.spelling import level_name, sparse_names

T = TypeVar("T")


def open_pass(job: Job, step: Step, launcher: Launcher) -> Pass[Any]:
    operator = job.plan.operator
    if (module := operator.passes(launcher.module)) is None:
        raise InputError(f"{operator.name} has no kernels for a GPU. Run it with --device cpu")
    kernels = getattr(module, step.name)(job, launcher)
    return Padded(kernels) if operator.loss else kernels


def layout(job: Job, name: str, slot: Slot) -> Layout:
    if name == job.plan.sparse:
        return Layout((job.rows_held(slot.shape[0]), *slot.shape[1:]), slot.dtype)
    axes = len(job.lead) if slot.tensor.role is Role.ROW else 1
    return Layout(job.shape(slot), slot.dtype, bool(slot.picks) or slot.tensor.role is Role.TABLE, axes)


def inherited(job: Job, lod: Sequence[T]) -> dict[str, T]:
    """The levels of the data's LoD that the outputs take over, by the names that they are written under."""
    taken = {name: lod[slot.tensor.lod] for name, slot in job.plan.outputs.items() if slot.tensor.lod}
    return {level_name(name, at): level for name, levels in taken.items() for at, level in enumerate(levels)}


def layouts(job: Job, sequences: Sequence[int]) -> dict[str, Layout]:
    """Everything that is written, given the sequences of each level of the LoD."""
    found = {name: layout(job, name, slot) for name, slot in job.plan.outputs.items()}
    found |= {name: Layout((count + 1,), INT64) for name, count in inherited(job, sequences).items()}
    if job.plan.sparse:
        shapes = (found[job.plan.sparse].rows,), ()
        found |= {name: Layout(shape, INT64) for name, shape in zip(sparse_names(job.plan.sparse), shapes, strict=True)}
    return found


def write_rest(job: Job, finished: Mapping[str, Any], held: Mapping[str, Any], sink: Sink) -> None:
    """The outputs that no block holds."""
    for name, slot in job.plan.outputs.items():
        if name not in sink.layouts or slot.tensor.role in (Role.ROW, Role.SEQUENCE):
            continue
        if slot.tensor.role is Role.WHOLE:
            sink.write(name, 0, finished[name])
        elif slot.tensor.role is Role.TABLE:
            tables.write_gradient(job, name, finished[name], sink)
        elif isinstance(tiled := held[name.removesuffix(GRAD)], tables.Streamed):
            tiled.write_gradient(name, sink)
        else:
            tables.write_gradient(job, name, tiled.sums, sink)
