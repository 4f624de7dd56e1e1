"""An input as the kernels will see it: its checked shape, its type, and its rows as matrices."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcli.engine.convert import INT32, INT64, convert
from opcli.engine.offsets import as_column
from opcli.host import Array, DType, Shape, memory
from opcli.ops.declare import Kind, Role, Tensor
from opcli.ops.job import Job
from opcli.storage.source import ArraySource, Source

AXES = "rows", "columns"


@dataclass
class Input:
    tensor: Tensor
    source: Source
    shape: Shape
    dtype: DType

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        """In flight, with the copy that a conversion makes."""
        converts = self.source.dtype != self.dtype or self.source.storage != "contiguous"
        return self.source.row_bytes + converts * self.width * self.dtype.itemsize

    def _convert(self, rows: Array, start: int) -> Array:
        return convert(rows.reshape(len(rows), self.width), self.dtype, self.source.label, self.shape, start)

    def rows(self, span: range) -> Array:
        return self._convert(self.source.read(span.start, span.stop), span.start)

    def resident(self, span: range) -> Any:
        """The rows where they are, if that is on the GPU and in the right type; else on the host."""
        if self.source.on_device is not None and self.source.dtype == self.dtype and self.source.nbytes:
            return self.source.on_device[span.start : span.stop]
        return self.rows(span)

    def whole(self, on_host: bool = False) -> Any:
        everything = range(self.source.rows)
        if self.source.on_device is not None:
            return self.rows(everything) if on_host else self.resident(everything)
        if self.dtype not in self.source.converted:
            if not (self.source.in_memory and self.source.dtype == self.dtype):
                memory.require(self.source.rows * self.row_bytes, f"{self.source.label}, which is held whole,")
            whole = self.rows(everything)
            self.source.verify()
            self.source.converted[self.dtype] = whole
        return self.source.converted[self.dtype]

    def take(self, rows: Array) -> Array:
        memory.require(len(rows) * self.row_bytes, f"{self.source.label}, with the {len(rows):,} rows in use,")
        self.source.scattered = True
        taken = self._convert(self.source.take(rows), 0)
        self.source.verify()
        return taken


def ones(name: str, shape: Shape, dtype: DType) -> Source:
    return ArraySource(f"{name} (ones)", np.broadcast_to(np.ones((), dtype), shape))


def type_for(tensor: Tensor, given: DType, job: Job) -> DType:
    if tensor.kind is Kind.FLOAT:
        return job.dtype
    return INT32 if tensor.kind is Kind.INTEGER and (given.kind, given.itemsize) == ("i", 4) else INT64


def fit(tensor: Tensor, source: Source, job: Job) -> tuple[Source, Shape]:
    """Hold a source's shape against the declaration, and fix the sizes that it gives."""
    axes, shape = tensor.shape.split(), source.shape
    if axes == ["*"]:
        return source, shape
    is_open = axes[-1] == "..."
    named = axes[:-1] if is_open else axes
    if not is_open:
        if axes[1:] in ([], ["1"]) and len(shape) == 2 and shape[0] == 1 and shape[1] != 1:
            source = as_column(source)
            shape = source.shape
        if len(shape) < len(axes):
            shape += (1,) * (len(axes) - len(shape))
        elif math.prod(shape[len(axes) :]) == 1:
            shape = shape[: len(axes)]
    columns_fit = all(size == 1 for axis, size in zip(named, shape, strict=False) if axis == "1")
    if len(shape) < len(named) or (not is_open and len(shape) > len(named)) or not columns_fit:
        problem = f"{tensor.name} has the shape {list(source.shape)}, but it must be [{', '.join(axes)}]"
        if len(shape) > len(named) and tensor.role is Role.ROW:
            problem += ". Merge its leading axes into rows"
        elif not columns_fit and tensor.below:
            problem += ". If it is one-hot, save its argmax(1)"
        raise job.refusal(problem)
    for axis, size, noun in zip(named, shape, AXES, strict=False):
        if axis != "1":
            job.fix(axis, size, f"the {noun} of {tensor.name}")
    if is_open:
        rest = shape[len(named) :]
        job.rest = rest if job.rest is None else job.rest
        if rest != job.rest and not math.prod(rest) == math.prod(job.rest) == 1:
            wanted = [*shape[: len(named)], *job.rest]
            raise job.refusal(f"{tensor.name} has the shape {list(shape)}, but it must be {wanted}")
    return source, shape


def declared_shape(tensor: Tensor, job: Job) -> Shape:
    axes = tensor.shape.split()
    sizes = tuple(1 if axis == "1" else job[axis] for axis in axes if axis != "...")
    return sizes + (job.rest or ()) if axes[-1] == "..." else sizes
