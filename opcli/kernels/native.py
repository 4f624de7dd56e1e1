"""Loads a CPU kernel's object code with llvmlite alone, as a built-in function.

That function is `entry(parcel, release_gil, start, stop, args)`. It checks the types of its arguments itself, and
returns MISMATCH if it was compiled for others. So a call costs under a microsecond, and none can misread an array.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opcli.host.clock import phase
from opcli.kernels import LANES
from opcli.kernels.cache import building, cached
from opcli.kernels.processor import linker
from opcli.kernels.signature import ENTRY, MISMATCH, Kernel, describe

Entry: TypeAlias = Callable[..., int]
METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_entries: dict[tuple[Kernel, int], list[Entry]] = {}
_loaded: dict[tuple[Kernel, int, Any], tuple[Any, _MethodDef]] = {}  # what the entries point into


def _load(kernel: Kernel, lanes: int, types: tuple[Any, ...]) -> None:
    def build() -> bytes:
        from opcli.kernels.compiler.cpu import object_code

        return object_code(kernel, types, lanes)

    binding, jit, _, target = linker()
    builder = binding.JITLibraryBuilder().add_object_img(cached(kernel, (types, lanes, target), build))
    library = builder.add_current_process().export_symbol(ENTRY).link(jit, f"kernel{len(_loaded)}")
    method = _MethodDef(kernel.__name__.encode(), library[ENTRY], METH_FASTCALL, None)
    _loaded[kernel, lanes, types] = library, method
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    entry = prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(method), np.ndarray, None)
    _entries[kernel, lanes] = [entry, *_entries.get((kernel, lanes), ())]


def call(
    kernel: Kernel,
    start: int,
    stop: int,
    args: tuple[Any, ...],
    lanes: int = LANES,
    *,
    release_gil: bool = False,
    parcel: int = 0,
) -> int:
    """Run `kernel` over a range, compiling or loading it first if need be. Returns the first bad item, or DONE.

    With the address of a `parcel`, the kernel and its arguments are only packed there, for other threads to run.
    """
    for entry in _entries.get((kernel, lanes), ()):
        if (result := entry(parcel, release_gil, start, stop, args)) != MISMATCH:
            return result
    types = tuple(map(describe, args))
    with phase("compile"), building:
        if (kernel, lanes, types) not in _loaded:
            _load(kernel, lanes, types)
    for entry in _entries[kernel, lanes]:
        if (result := entry(parcel, release_gil, start, stop, args)) != MISMATCH:
            return result
    raise TypeError(f"{kernel.__name__} takes only plain arrays that are contiguous, aligned and in native byte order")
