"""The names, shapes and types of a call's results, from those of its tensors. Sizes may be symbolic.

The call is bound and compiled as usual, on an example of each size. The program then says where each size of a
result comes from, and the symbolic size is taken from there.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from opcli.devices.torch_internals import example_of
from opcli.engine.bind import Inputs, bind
from opcli.engine.plan.program import ROW, Program
from opcli.engine.prepare import compiled
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host import Shape, named_dtype
from opcli.ops.declare import Operator
from opcli.ops.plan import Slot
from opcli.ops.tensors import GRAD, Role
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files
from opcli.storage.source import ArraySource
from opcli.storage.spelling import Form, level_name, sparse_names
from opcli.torch.call import Call

Sizes = tuple[Any, ...]
"""A shape, with integers or symbolic ones."""


class _Blank(ArraySource):
    has_values = False

    def __init__(self, label: str, shape: Shape, dtype: str) -> None:
        super().__init__(label, np.broadcast_to(np.zeros((), named_dtype(dtype)), shape))


class _Blanks(Arrays):
    def _value(self, name: str) -> Any:
        raise InputError(f"{name} is a setting, and a graph does not know a tensor's value. Give it as an argument")


class Compiled(NamedTuple):
    inputs: Inputs
    program: Program

    def result_names(self) -> list[str]:
        """Floats come first, as `torch.library.opcheck` adds all results to the first one."""
        names: list[str] = []
        for name, slot in sorted(self.program.outputs.items(), key=lambda item: item[1].dtype.kind == "i"):
            levels = range(self.program.levels)[slot.tensor.lod or slice(0)]
            names += name, *(level_name(name, number) for number in range(len(levels)))
            names += sparse_names(name)[:1] if name in self.program.sparse else ()
        return names


@lru_cache(64)
def _compiled(operator: Operator, fields: tuple[Any, ...], flags: tuple[Any, ...], specs: tuple[Any, ...]) -> Compiled:
    request = Request(operator.name, flags=dict(flags), **dict(fields))
    with Files() as files:
        inputs = bind(request, _Blanks({key: _Blank(key, shape, dtype) for key, shape, dtype in specs}), files)
    return Compiled(inputs, compiled(request, inputs)[0])


def compile_call(call: Call, tensors: Mapping[str, torch.Tensor]) -> Compiled:
    """Attributes that each job brings itself are no part of a program, and are left out."""
    derived = [each.name for each in call.operator.attributes if each.derive]
    fields = tuple(item for item in call.fields().items() if item[1] is not None)
    flags = tuple(
        (name, tuple(v) if isinstance(v, list) else v) for name, v in call.attributes.items() if name not in derived
    )
    specs = tuple(
        (key, tuple(map(example_of, tensor.shape)), str(tensor.dtype).removeprefix("torch."))
        for key, tensor in tensors.items()
        if key not in derived
    )
    return _compiled(call.operator, fields, flags, specs)


class Outline:
    def __init__(self, call: Call, tensors: Mapping[str, torch.Tensor], unknown: Callable[[], Any]) -> None:
        """`unknown` gives a new size that only the data can tell."""
        self._inputs, self._program = compile_call(call, tensors)
        self._unknown = unknown
        self._tensors = tensors
        self._shapes = {name: tuple(tensors[member.name].shape) for name, member in self._inputs.members.items()}
        self._sizes: dict[str, Any] = {}
        self._data = call.operator.inputs[0].name
        self._cut_by_positions = any(probe.gives for probe in self._inputs.probes)

    def _once(self, symbol: str) -> Any:
        if symbol not in self._sizes:
            self._sizes[symbol] = self._unknown()
        return self._sizes[symbol]

    def _lead(self) -> Sizes:
        start = len(self._program.guards[self._data].before)
        return self._shapes[self._data][start : start + self._program.axes] or (1,)

    def _sequences(self, level: int) -> Any:
        if self._cut_by_positions:
            return self._once("B")
        if not self._inputs.lod:
            return math.prod(self._lead()[:-1])
        entries = self._tensors[self._inputs.lod_members[level].name].numel()
        return entries - 1 if self._inputs.lod[level].form is Form.OFFSETS else entries

    def _columns(self, name: str) -> Sizes:
        return self._shapes[name][self._program.row_axes(name) :]

    def _size(self, symbol: str, example: int) -> Any:
        for name in self._shapes:
            if self._program.inputs[name].tensor.shape.split()[1:] == [symbol]:
                return math.prod(self._columns(name))
        if symbol in self._program.operator.survey(self._inputs.specs, self._inputs.values).sizes:
            return self._once(symbol)
        for name in self._shapes:  # `infer` has derived it, so the graph is for these columns alone
            int(math.prod(self._columns(name)))
        return example

    def _shape(self, slot: Slot) -> Sizes:
        role = slot.tensor.role
        if role in (Role.TABLE, Role.TILED):
            table = slot.tensor.name.removesuffix(GRAD)
            rows = self._shapes[table][: self._program.row_axes(table)]
            return math.prod(rows), math.prod(self._columns(table))
        if role is Role.WHOLE:
            return slot.shape
        front = self._lead() if role is ROW else (self._sequences(-1),)
        axes = slot.tensor.shape.split()[1:]
        if axes == ["..."]:
            return front + self._columns(self._data)
        return front + tuple(
            1 if axis == "1" else self._size(axis, size) for axis, size in zip(axes, slot.shape, strict=True)
        )

    def of(self, result: str) -> tuple[Sizes, torch.dtype]:
        name, _, level = result.partition("@LOD")
        if name.removesuffix("@ROWS") in self._program.sparse:
            raise NotImplementedError(
                f"PyTorch cannot carry a sparse gradient through a compiled graph, so leave out is_sparse, or call "
                f"{self._program.name} outside the graph"
            )
        slot = self._program.outputs[name]
        if level:
            return (self._once(result) if self._cut_by_positions else self._sequences(int(level)) + 1,), torch.int64
        return self._shape(slot), getattr(torch, slot.dtype.name)
