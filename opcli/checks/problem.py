"""An operator with its inputs in memory, as the checks and the benchmark hand them around."""

import math
from dataclasses import dataclass, replace

import numpy as np

from opcli.engine import call
from opcli.engine.batch.item import prepare_file
from opcli.engine.bind.tensors import Binding
from opcli.engine.prepare import prepare
from opcli.engine.request import Request
from opcli.engine.run import blocks
from opcli.engine.run.blocks import Bound
from opcli.engine.run.results import layouts_of
from opcli.host import Array, arithmetic_dtype, is_float, memory
from opcli.ops.case import Attrs, Rng, Tensors
from opcli.ops.declare import Operator
from opcli.ops.tensors import Role
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files
from opcli.storage.spelling import level_name, sparse_names


@dataclass(frozen=True)
class Problem:
    operator: Operator
    tensors: Tensors
    """The forward inputs under their exact names, and perhaps the output's gradient."""
    attrs: Attrs
    compat: bool = False
    is_large: bool = False
    """The references would be too slow, so the kernels stand in for them."""

    def inputs(self, grad: bool) -> Tensors:
        unwanted = "" if grad or not self.operator.differentiated else self.operator.incoming.name
        return {name: value for name, value in self.tensors.items() if name != unwanted}

    def request(self, grad: bool, device: str = "cpu", threads: int | None = None) -> Request:
        compat = "paddle" if self.compat else None
        return Request(self.operator.name, grad, flags=self.attrs, device=device, threads=threads, compat=compat)

    def run(self, grad: bool, device: str = "cpu", threads: int | None = None) -> Tensors:
        return call.run(self.request(grad, device, threads), self.inputs(grad))

    def bound(self, grad: bool) -> Bound:
        return prepare(self.request(grad), Arrays(self.inputs(grad)), Files()).bound

    def holding(self, tensors: Tensors) -> "Problem":
        return replace(self, tensors=self.tensors | tensors)

    def settled(self) -> "Problem":
        """With the value of every attribute that has one, be it a default or derived."""
        return replace(self, attrs=_settings(self.bound(False)))

    def with_gradient(self, rng: Rng) -> "Problem":
        """With a random gradient for the output, if the operator takes one and there is none."""
        operator = self.operator
        if not operator.differentiated or operator.incoming.name in self.tensors:
            return self
        layout = layouts_of(self.bound(False))[operator.differentiated]
        return self.holding({operator.incoming.name: rng.normal(size=layout.shape).astype(layout.dtype)})

    @property
    def class_axis(self) -> int | None:
        """Counted from the front. It is None if that is the last axis."""
        rank = self.tensors[self.operator.inputs[0].name].ndim if self.operator.class_axis else 1
        axis = self.attrs.get(self.operator.class_axis, -1) % rank
        return None if axis == rank - 1 else axis

    def moved(self, source: int, destination: int) -> "Problem":
        """With the classes on another axis."""
        rank = self.tensors[self.operator.inputs[0].name].ndim
        tensors = move_axes(self.operator, self.tensors, rank, source, destination)
        return replace(self, tensors=tensors, attrs=self.attrs | {self.operator.class_axis: destination})

    def as_type(self, dtype: str) -> "Problem":
        with np.errstate(over="ignore"):
            floats = {name: value for name, value in self.tensors.items() if is_float(value.dtype)}
            return self.holding(
                {name: value.astype(arithmetic_dtype(dtype), copy=False) for name, value in floats.items()}
            )


def move_axes(operator: Operator, tensors: Tensors, rank: int, source: int, destination: int) -> Tensors:
    """Of the tensors by rows, those with `rank` axes have one for the classes."""
    declared = *operator.reads(True), *operator.outputs, *operator.gradients
    by_rows = {each.name for each in declared if each.role is Role.ROW}
    return {
        name: np.moveaxis(value, source, destination).copy() if name in by_rows and value.ndim == rank else value
        for name, value in tensors.items()
    }


def _settings(bound: Bound) -> Attrs:
    names = (attribute.name for attribute in bound.program.operator.attributes if attribute.from_files)
    return {name: bound.job.attrs[name] for name in names if bound.job.attrs[name] is not None}


def dense(results: Tensors, name: str) -> Array:
    """A result in full, also if it is row-sparse."""
    rows, height = sparse_names(name)
    if rows not in results:
        return np.asarray(results[name])
    full = np.zeros((int(results[height]), *results[name].shape[1:]), results[name].dtype)
    full[np.asarray(results[rows])] = np.asarray(results[name])
    return full


def sequences_in(bound: Bound, rows: range) -> tuple[range, Array]:
    """The sequences that meet these rows, and their offsets within them."""
    first = 0
    stop = 0
    inner = []
    for _, offsets in bound.cuts.windows():
        ends = offsets[1:]
        first += int(np.searchsorted(ends, rows.start, "right")) if rows.start else 0
        stop += int(np.searchsorted(offsets[:-1], rows.stop)) if rows.stop < bound.job.rows else len(ends)
        inner.append(ends[((ends > rows.start) | (rows.start == 0)) & (ends <= rows.stop)])
    ends = np.append(np.concatenate(inner), rows.stop)[: stop - first]
    return range(first, stop), np.append(0, ends - rows.start)


def excerpt(bound: Bound, rows: range, flat: bool = False) -> Problem:
    """Some rows of a job, with its tables. Whole sequences of a padded batch keep their axes, unless `flat`."""
    job = bound.job
    plan = job.plan
    operator = plan.operator
    length = math.prod(job.lead[1:])
    is_padded = plan.axes > 1 and not plan.levels
    is_whole = is_padded and not flat and length > 0 and rows.start % length == rows.stop % length == 0
    lead = (len(rows) // length, *job.lead[1:]) if is_whole else (len(rows),)
    has_lod = not is_whole and bool(plan.levels or plan.axes > 1)
    sequences, offsets = sequences_in(bound, rows) if has_lod or operator.pools else (range(0), np.zeros(1))
    tensors = {level_name(operator.inputs[0].name, 0): offsets} if has_lod else {}
    for name, slot in plan.inputs.items():
        if any(name == stored.name for stored in operator.stored):
            continue
        source = bound.sources[name]
        role = slot.tensor.role
        span = rows if role is Role.ROW else sequences if role is Role.SEQUENCE else range(source.rows)
        memory.require(4 * 8 * len(span) * slot.width, f"{source.label}, in float64 and with its gradient,")
        values = blocks.read_rows(bound, name, span)
        front = lead if role is Role.ROW else (len(span),) if role is Role.SEQUENCE else ()
        tensors[name] = np.array(values).view(arithmetic_dtype(values.dtype.name)).reshape(front + slot.shape)
        source.verify()
    attrs = _settings(bound) | ({operator.class_axis: -1} if operator.class_axis else {})
    return Problem(operator, tensors, attrs, plan.compat)


def from_file(request: Request, text: str | None, grad: bool = False) -> Problem:
    """A user's own job, in memory. With `grad` it has the output's gradient too, if the input does."""
    with Files() as files:
        location = files.parse(text) if text else None
        prepared = prepare_file(replace(request, grad=False), location, files)
        backward = replace(request, grad=grad)
        if grad and request.operator.incoming.name in Binding(backward, prepared.inputs.containers[0], files).members:
            prepared = prepare_file(backward, location, files)
        problem = excerpt(prepared.bound, range(prepared.bound.job.rows))
    axis = prepared.bound.program.class_axis
    return replace(problem if axis is None else problem.moved(-1, axis), is_large=True)
