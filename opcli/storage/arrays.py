"""Arrays in memory, behind the same two interfaces as files."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import memory
from opcli.kernels.launch import Launcher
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
        if hasattr(value, "__cuda_array_interface__") and not isinstance(value, np.ndarray):
            return ArraySource(name, value)
        if getattr(value, "mask", None) is not None and np.ma.is_masked(value):
            raise InputError(f"{name} is a masked array. Fill it, and give its rows of padding as Mask")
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
    """Kernels write straight into the arrays that are returned, which lie where `launcher` has its own."""

    def __init__(self, layouts: Mapping[str, Layout], launcher: Launcher) -> None:
        super().__init__(layouts)
        self.on_device = launcher.module != "cpu"
        if layouts and not self.on_device:
            largest = max(layouts, key=lambda name: layouts[name].nbytes)
            memory.require(sum(layout.nbytes for layout in layouts.values()), f"the result, with {largest},")
        self._launcher, self._matrices = launcher, dict[str, Any]()

    def _matrix(self, name: str) -> Any:
        if name not in self._matrices:
            layout = self.layouts[name]
            allocate = self._launcher.zeros if layout.zeroed else self._launcher.empty
            self._matrices[name] = allocate((layout.rows, layout.width), layout.dtype)
        return self._matrices[name]

    def view(self, name: str, start: int, stop: int) -> Any:
        return self._matrix(name)[start:stop]

    def write(self, name: str, start: int, rows: Any) -> None:
        is_ours = not isinstance(rows, np.ndarray) or (rows.flags.writeable and not self.on_device)
        if name not in self._matrices and rows.size == math.prod(self.layouts[name].shape) and is_ours:
            self._matrices[name] = rows
        else:
            self._launcher.write(self._matrix(name)[start : start + len(rows)], rows)

    def arrays(self) -> dict[str, Any]:
        """A scalar, such as the height of a sparse gradient, comes to the host."""
        results = {name: self._matrix(name).reshape(layout.shape) for name, layout in self.layouts.items()}
        return {name: array if array.shape else np.asarray(array) for name, array in results.items()}
