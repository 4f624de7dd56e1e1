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
from opcli.engine.plan.program import ROW, SEQUENCE, Program
from opcli.engine.prepare import compiled
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host import Shape, from_end, named_dtype, to_end
from opcli.ops.declare import Operator
from opcli.ops.plan import Slot
from opcli.ops.tensors import GRAD, Role
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files
from opcli.storage.moved import Moved
from opcli.storage.source import ArraySource
from opcli.storage.spelling import Form, level_name, sparse_names
from opcli.torch.call import Call, is_for_the_gradient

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

    @property
    def is_cut_by_positions(self) -> bool:
        """Only the data then tells the number of sequences."""
        return any(probe.gives for probe in self.inputs.probes)

    def result_names(self) -> list[str]:
        """Floats come first, as `torch.library.opcheck` adds all results to the first one."""
        outputs = self.program.outputs
        # A graph cannot hold offsets whose number no other result tells.
        has_levels = not self.is_cut_by_positions or any(slot.tensor.role is SEQUENCE for slot in outputs.values())
        names: list[str] = []
        for name, slot in sorted(outputs.items(), key=lambda item: item[1].dtype.kind == "i"):
            names.append(name)
            if name in self.program.sparse:
                names.append(sparse_names(name)[0])
            elif slot.tensor.lod and has_levels and not name.endswith(GRAD):
                levels = range(self.program.levels)[slot.tensor.lod]
                names += (level_name(name, number) for number in range(len(levels)))
        return names


def _hashable(settings: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    given = ((name, value) for name, value in settings.items() if value is not None)
    return tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in given)


@lru_cache(64)
def _compiled(operator: Operator, fields: tuple[Any, ...], flags: tuple[Any, ...], specs: tuple[Any, ...]) -> Compiled:
    request = Request(operator.name, flags=dict(flags), **dict(fields))
    with Files() as files:
        inputs = bind(request, _Blanks({key: _Blank(key, shape, dtype) for key, shape, dtype in specs}), files)
    return Compiled(inputs, compiled(request, inputs)[0])


def compile_call(call: Call, tensors: Mapping[str, torch.Tensor]) -> Compiled:
    """It leaves out what no shape depends on: a seed, and what only a gradient reads."""
    operator = call.operator
    derived = [each.name for each in operator.attributes if each.derive]
    is_gradient = bool(call.wanted.gradients)
    fields = call.fields() | {"grad_ones": is_gradient}
    flags = {name: value for name, value in call.attributes.items() if name not in derived}
    specs = [
        (key, tuple(map(example_of, tensor.shape)), str(tensor.dtype).removeprefix("torch."))
        for key, tensor in tensors.items()
        if key not in derived and not (is_gradient and is_for_the_gradient(operator, key))
    ]
    return _compiled(operator, _hashable(fields), _hashable(flags), tuple(specs))


class Outline:
    def __init__(self, call: Call, tensors: Mapping[str, torch.Tensor], unknown: Callable[[], Any]) -> None:
        """`unknown` gives a new size that only the data can tell."""
        compiled_call = compile_call(call, tensors)
        self._inputs, self._program = compiled_call
        self._unknown = unknown
        self._tensors = tensors
        self._shapes = {name: tuple(tensors[member.name].shape) for name, member in self._inputs.members.items()}
        for name, source in self._inputs.stored.items():
            if isinstance(source, Moved):
                self._shapes[name] = to_end(self._shapes[name], source.axis)
        self._sizes: dict[str, Any] = {}
        self._data = call.operator.inputs[0].name
        self._cut_by_positions = compiled_call.is_cut_by_positions

    def _unknown_size(self, symbol: str) -> Any:
        if symbol not in self._sizes:
            self._sizes[symbol] = self._unknown()
        return self._sizes[symbol]

    def _lead(self) -> Sizes:
        start = len(self._program.guards[self._data].before)
        return self._shapes[self._data][start : start + self._program.axes] or (1,)

    def _sequences(self, level: int) -> Any:
        if self._cut_by_positions:
            return self._unknown_size("B")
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
            return self._unknown_size(symbol)
        if (label := self._program.operator.label) in self._shapes:
            int(math.prod(self._columns(label)))  # `infer` may have derived it from these, so this fixes them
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
        sizes = zip(axes, slot.shape, strict=False)  # a last axis of 1 may be dropped
        shape = front + tuple(1 if axis == "1" else self._size(axis, size) for axis, size in sizes)
        is_moved = role is ROW and self._program.class_axis is not None
        return from_end(shape, self._program.class_axis or 0) if is_moved else shape

    def of(self, result: str) -> tuple[Sizes, torch.dtype]:
        name, _, level = result.partition("@LOD")
        if name.removesuffix("@ROWS") in self._program.sparse:
            raise NotImplementedError(
                f"PyTorch cannot carry a sparse gradient through a compiled graph, so leave out is_sparse, or call "
                f"{self._program.name} outside the graph"
            )
        slot = self._program.outputs[name]
        if level:
            return (self._sequences(int(level)) + 1,), torch.int64
        return self._shape(slot), getattr(torch, slot.dtype.name)
