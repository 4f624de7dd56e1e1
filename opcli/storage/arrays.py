"""Arrays in memory, behind the same two interfaces as files."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, buffers, memory
from opcli.storage.sink import Layout, Sink
from opcli.storage.source import RAGGED, ArraySource, Container, Source, require_scalar


class Arrays(Container):
    def __init__(self, arrays: Mapping[str, Any], label: str = "") -> None:
        super().__init__(label)
        self._arrays = arrays

    def names(self) -> list[str]:
        return [name for name in self._arrays if isinstance(name, str)]

    def _open(self, name: str) -> Source:
        value = self._arrays[name]
        if isinstance(value, Source):
            return value
        if getattr(value, "mask", None) is not None and np.ma.is_masked(value):
            raise InputError(f"{name} has masked entries, and the operators know no mask. Fill them first")
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"{name} {RAGGED}") from error
        except (TypeError, RuntimeError) as error:
            raise InputError(f"{name} cannot be read as an array: {error}") from error
        return ArraySource(self.label_of(name), array)

    def _value(self, name: str) -> Any:
        require_scalar(name, np.shape(self._arrays[name]))
        return np.asarray(self._arrays[name])


class ArraySink(Sink):
    """Kernels write straight into the arrays that are returned."""

    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        super().__init__(layouts)
        if layouts and not self.on_device:
            largest = max(layouts, key=lambda name: layouts[name].nbytes)
            memory.require(sum(layout.nbytes for layout in layouts.values()), f"the result, with {largest},")
        self._matrices: dict[str, Any] = {}

    def allocate(self, layout: Layout) -> Any:
        return buffers.for_output((layout.rows, layout.width), layout.dtype, layout.zeroed)

    def _matrix(self, name: str) -> Any:
        if name not in self._matrices:
            self._matrices[name] = self.allocate(self.layouts[name])
        return self._matrices[name]

    def view(self, name: str, start: int, stop: int) -> Any:
        return self._matrix(name)[start:stop]

    def write(self, name: str, start: int, rows: Array) -> None:
        layout = self.layouts[name]
        if name not in self._matrices and rows.size == math.prod(layout.shape) and rows.flags.writeable:
            self._matrices[name] = rows
        else:
            self._matrix(name)[start : start + len(rows)] = rows

    def source(self, name: str) -> Source:
        return ArraySource(name, self.arrays()[name])

    def arrays(self) -> dict[str, Any]:
        return {name: self._matrix(name).reshape(layout.shape) for name, layout in self.layouts.items()}
