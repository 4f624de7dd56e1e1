"""Compiles a kernel to object code, behind a C entry point that takes Python's own objects."""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import compiler, registry, types
from numba.core.compiler_lock import global_compiler_lock

from opcli.kernels.compiler import copies, functions, lanes, memory, strips, threads
from opcli.kernels.compiler.entry import entry_module
from opcli.kernels.compiler.matrix import numba_type
from opcli.kernels.compiler.numba_internals import InlinedOnly, object_library
from opcli.kernels.signature import Kernel, Translator, TupleType, takes_range


def _inlined(function: Kernel) -> Any:
    """No `fastmath`, so NaN and infinities behave, and sums keep the order in which they are written."""
    options = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}
    return numba.njit(forceinline=True, no_cpython_wrapper=True, pipeline_class=InlinedOnly, **options)(function)


@cache
def _translator(count: int) -> Translator:
    fill_with = memory.load
    cast = lanes.cast
    alone: dict[str, Kernel] = {
        "team": lambda: 1,
        "rank": lambda: 0,
        "exchange": lambda value, partner: value,
        "for_sums": lambda values: cast(values, np.float64),
        "team_barrier": lambda: None,
        "load": lambda array, row, column, fill=0: fill_with(array, row, column, fill),
    }
    bodies = vars(memory) | vars(copies) | vars(lanes) | vars(functions) | vars(strips) | vars(threads)
    bodies |= {name: _inlined(body) for name, body in alone.items()}
    return Translator(bodies, {"LANES": count}, _inlined)


def object_code(kernel: Kernel, described: tuple[Any, ...], count: int) -> bytes:
    """`count` is the numbers in a vector."""
    typing = registry.cpu_target.typing_context
    context = registry.cpu_target.target_context
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = flags.forceinline = True
    flags.nrt = False
    flags.error_model = "numpy"
    library = object_library(kernel.__name__)
    ranged = takes_range(kernel)
    args = (*[types.int64] * (2 if ranged else 1), *(numba_type(each, count) for each in described))
    with global_compiler_lock:
        compiled = compiler.compile_extra(
            typing, context, _translator(count).copy(kernel), args, None, flags, {}, library
        )
        library.add_ir_module(entry_module(context, compiled, TupleType(tuple, described), count))
        library.get_function(compiled.fndesc.llvm_func_name).linkage = "internal"  # so that only the inlined copy stays
        return bytes(library.emit_native_object())
