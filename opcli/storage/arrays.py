"""Arrays in memory, behind the same two interfaces as files."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opcli.errors import InputError, Option
from opcli.host import Array, memory
from opcli.kernels.launch import Launcher
from opcli.storage.container import Container, require_scalar
from opcli.storage.raw import Raw
from opcli.storage.scratch import Scratch
from opcli.storage.sink import Layout, Sink
from opcli.storage.source import RAGGED, ArraySource, Source
from opcli.storage.spelling import level_name


def as_array(name: str, value: Any, device: str = "gpu") -> Any:
    """An array of NumPy's, or one that is on a GPU."""
    if hasattr(value, "__cuda_array_interface__") and not isinstance(value, np.ndarray):
        if device != "gpu":
            raise InputError(f"{name} is on a GPU. Give ", Option("device", "gpu"), ", or copy it to the host")
        return value
    if getattr(value, "mask", None) is not None and np.ma.is_masked(value):
        raise InputError(f"{name} is a masked array. Fill it, and give its rows of padding as Mask")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} {RAGGED}") from error
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from error


def _presence(name: str, value: Any) -> object:
    return value is not None


def _form(name: str, value: Any) -> object:
    try:
        array = as_array(name, value)
    except InputError:
        return None
    return array.shape, array.dtype


def _values(name: str, value: Any) -> object:
    """Bytes tell 0.0 from −0.0. Those of objects are only addresses."""
    if (form := _form(name, value)) is None:
        return None
    array = np.asarray(value)
    return form, repr(array.tolist()) if array.dtype.hasobject else array.tobytes()


class Arrays(Container):
    """One that is None is absent. What is looked at is noted, so that a later call can be held against this one."""

    def __init__(self, arrays: Mapping[str, Any], device: str = "cpu") -> None:
        super().__init__("")
        self._arrays = arrays
        self._device = device
        self._opened: set[str] = set()
        self._read: set[str] = set()

    def names(self) -> list[str]:
        return [name for name, value in self._arrays.items() if isinstance(name, str) and value is not None]

    def _open(self, name: str) -> Source:
        self._opened.add(name)
        value = self._arrays[name]
        return value if isinstance(value, Source) else ArraySource(name, as_array(name, value, self._device))

    def note_values(self, name: str) -> None:
        self._read.add(name)

    def _value(self, name: str) -> Any:
        require_scalar(name, np.shape(self._arrays[name]))
        return np.asarray(self._arrays[name])

    def looks(self, but: Collection[str]) -> list[tuple[str, Callable[[str, Any], object], object]]:
        """For each member, a function that gives what was looked at of it, and its result. `but` only if read."""
        found: list[tuple[str, Callable[[str, Any], object], object]] = []
        for name, value in self._arrays.items():
            if name in self._read or name not in but:
                look = _values if name in self._read else _form if name in self._opened else _presence
                found.append((name, look, look(name, value)))
        return found


def copied_levels(name: str, levels: Sequence[Any], launcher: Launcher) -> dict[str, Any]:
    """A result's LoD, from offsets of any device, in arrays of its own."""
    copies = {}
    for number, offsets in enumerate(levels):
        copies[level_name(name, number)] = copy = launcher.empty(offsets.shape, offsets.dtype)
        launcher.write(copy, offsets)
    return copies


class ArraySink(Sink):
    """Kernels write straight into the arrays that are returned, which lie where `launcher` has its own."""

    def __init__(self, layouts: Mapping[str, Layout], launcher: Launcher) -> None:
        super().__init__(layouts)
        self.on_device = launcher.module != "cpu"
        self._launcher = launcher
        self._matrices: dict[str, Any] = {}

    def _matrix(self, name: str) -> Any:
        if name not in self._matrices:
            layout = self.layouts[name]
            if not self.on_device:
                memory.require(layout.nbytes, f"the result {name}")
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

    def write_copy(self, name: str, start: int, rows: Any) -> None:
        self._launcher.write(self._matrix(name)[start : start + len(rows)], rows)

    def source(self, name: str) -> Source:
        return ArraySource(name, self._matrix(name))

    def arrays(self) -> dict[str, Any]:
        """A scalar, such as the height of a sparse gradient, comes to the host."""
        results = {name: self._matrix(name).reshape(layout.shape) for name, layout in self.layouts.items()}
        return {name: array if array.shape else np.asarray(array) for name, array in results.items()}


class ScratchSink(Sink):
    """Keeps results in scratch files, from which the rows that were written can be read back."""

    def __init__(self, layouts: Mapping[str, Layout], folder: Path | None) -> None:
        super().__init__(layouts)
        self._files = {name: Scratch(name, folder) for name in layouts}

    def write(self, name: str, start: int, rows: Array) -> None:
        self._files[name].write(start * self.layouts[name].row_bytes, rows)

    def source(self, name: str) -> Source:
        layout = self.layouts[name]
        file = self._files[name]
        return Raw(name, (file.size // layout.row_bytes, layout.width), layout.dtype, file, 0)
