"""The types of a kernel's arguments as plain data, and its source as one device sees it."""

import dis
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opcli.host import Array
from opcli.kernels import primitives

Kernel: TypeAlias = Callable[..., Any]

# Of the function around a CPU kernel, which `native.py` describes:
ENTRY = "opcli_entry"
DONE, MISMATCH, NO_MEMORY = -1, -2, -3  # what an entry returns in place of a bad item
PARCEL_BYTES = 2048


class ArrayType(NamedTuple):
    dtype: str
    ndim: int


class TupleType(NamedTuple):
    kind: type
    fields: tuple[Any, ...]


class Scratch(NamedTuple):
    """An argument that reaches a CPU kernel as a matrix of its own, which holds anything.

    It begins a cache line, and has room for a vector after its end.
    """

    like: Array
    rows: int
    columns: int


@lru_cache(256)
def scratch(rows: int, columns: int, dtype: Any) -> Scratch:
    return Scratch(np.empty((0, 0), dtype), rows, columns)


def describe(value: Any) -> Any:
    """An `ArrayType`, a `TupleType`, None, or one of the types int, float and bool."""
    if value is None or type(value) in (int, float, bool):
        return None if value is None else type(value)
    if isinstance(value, tuple):
        return TupleType(type(value), tuple(map(describe, value)))
    if getattr(value, "ndim", 0) not in (1, 2):
        raise TypeError(f"a kernel cannot take {value!r}")
    return ArrayType(value.dtype.name, value.ndim)


def takes_range(kernel: Kernel) -> bool:
    return kernel.__code__.co_varnames[0] == "start"


class Translator:
    """Copies a kernel, and each function that it calls, with other values for some of their globals."""

    def __init__(self, bodies: Mapping[str, Any], constants: Mapping[str, Any], wrap: Callable[[Any], Any]) -> None:
        """`bodies` stand in for the primitives, and `wrap` is applied to each function that is called."""
        self._bodies = bodies
        self._constants = constants
        self._wrap = wrap
        self._called: dict[Kernel, Any] = {}

    def copy(self, function: Kernel) -> Kernel:
        names = {"__name__": function.__module__}
        for name in {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}:
            if name in function.__globals__:
                value = function.__globals__[name]
                names[name] = self.called(value) if type(value) is FunctionType else self._constants.get(name, value)
        copied = FunctionType(function.__code__, names, function.__name__, function.__defaults__)
        copied.__qualname__ = function.__qualname__
        return copied

    def called(self, function: Kernel) -> Any:
        if function not in self._called:
            is_primitive = function.__module__ == primitives.__name__
            self._called[function] = (
                self._bodies[function.__name__] if is_primitive else self._wrap(self.copy(function))
            )
        return self._called[function]
