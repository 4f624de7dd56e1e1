"""Compiles a kernel to object code, behind a C entry point that takes Python's own objects."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, compiler, registry, types
from numba.core.compiler_lock import global_compiler_lock

from opcli.host import named_dtype
from opcli.kernels import LANES
from opcli.kernels.compiler import functions, lanes, memory
from opcli.kernels.compiler.layout import (
    ALIGNED,
    BYTE_ORDER,
    C_CONTIGUOUS,
    CHAR,
    DATA,
    DESCRIPTOR,
    FLAGS,
    ITEMSIZE,
    KIND,
    NDIM,
    SHAPE,
    TYPE,
)
from opcli.kernels.compiler.matrix import numba_type
from opcli.kernels.compiler.vector import I32, I64, call
from opcli.kernels.native import ENTRY, MISMATCH
from opcli.kernels.signature import ArrayType, Kernel, Translator, TupleType, takes_range

OBJECT = cgutils.voidptr_t
I8 = ir.IntType(8)


def _inlined(function: Kernel) -> Any:
    """No `fastmath`, so NaN and infinities behave, and sums keep the order in which they are written."""
    options = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **options)(function)


@cache
def _translator() -> Translator:
    fill_with = memory.load
    alone: dict[str, Kernel] = {
        "team": lambda: 1,
        "rank": lambda: 0,
        "exchange": lambda value, partner: value,
        "team_barrier": lambda: None,
        "load": lambda array, row, column, fill=0: fill_with(array, row, column, fill),
    }
    bodies = vars(memory) | vars(lanes) | vars(functions) | {name: _inlined(body) for name, body in alone.items()}
    return Translator(bodies, {}, _inlined)


class _Unpacker:
    """Emits the code that turns Python objects into a kernel's arguments, or returns MISMATCH."""

    def __init__(self, context: Any, builder: Any, ndarray: Any) -> None:
        self.context = context
        self.builder = builder
        self.ndarray = ndarray
        self.mismatch = builder.append_basic_block()
        with builder.goto_block(self.mismatch):
            builder.ret(call(builder, "PyLong_FromLongLong", OBJECT, I64(MISMATCH)))

    def require(self, value: Any, wanted: Any, comparison: str = "==") -> None:
        passed = self.builder.append_basic_block()
        self.builder.cbranch(self.builder.icmp_unsigned(comparison, value, wanted), passed, self.mismatch)
        self.builder.position_at_end(passed)

    def field(self, start: Any, offset: int, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(self.builder.gep(start, [I64(offset)]), kind.as_pointer()))

    def symbol(self, name: str) -> Any:
        return self.builder.module.globals.get(name) or ir.GlobalVariable(self.builder.module, I8, name)

    def _array(self, item: Any, described: ArrayType) -> list[Any]:
        self.require(self.field(item, TYPE, OBJECT), self.ndarray)
        self.require(self.field(item, NDIM, I32), I32(described.ndim))
        flags = I32(C_CONTIGUOUS | ALIGNED)
        self.require(self.builder.and_(self.field(item, FLAGS, I32), flags), flags)
        descriptor = self.field(item, DESCRIPTOR, OBJECT)
        dtype = named_dtype(described.dtype)
        self.require(self.field(descriptor, KIND, I8), I8(ord(dtype.kind)))
        self.require(self.field(descriptor, ITEMSIZE, I64), I64(dtype.itemsize))
        self.require(self.field(descriptor, BYTE_ORDER, I8), I8(ord(np.dtype("f4").newbyteorder().byteorder)), "!=")
        if dtype.kind not in "iuV":  # two characters each name a 64-bit integer and bfloat16
            self.require(self.field(descriptor, CHAR, I8), I8(ord(dtype.char)))
        shape = self.field(item, SHAPE, OBJECT)
        columns = self.field(shape, 8, I64) if described.ndim == 2 else I64(1)
        return [self.field(item, DATA, I64), self.field(shape, 0, I64), columns]

    def unpack(self, item: Any, described: Any) -> Any:
        builder = self.builder
        kind = numba_type(described, LANES)
        if isinstance(described, TupleType):
            is_tuple = call(
                builder, "PyType_IsSubtype", I32, self.field(item, TYPE, OBJECT), self.symbol("PyTuple_Type")
            )
            self.require(is_tuple, I32(1))
            self.require(call(builder, "PyTuple_Size", I64, item), I64(len(described.fields)))
            items = [call(builder, "PyTuple_GetItem", OBJECT, item, I64(at)) for at in range(len(described.fields))]
            return self.context.make_tuple(builder, kind, list(map(self.unpack, items, described.fields)))
        if isinstance(described, ArrayType):
            return cgutils.make_anonymous_struct(builder, self._array(item, described))
        if described is None:
            self.require(item, self.symbol("_Py_NoneStruct"))
            return cgutils.make_anonymous_struct(builder, [I64(0)] * 3)
        name = {int: "PyLong_Type", float: "PyFloat_Type", bool: "PyBool_Type"}[described]
        self.require(self.field(item, TYPE, OBJECT), self.symbol(name))
        if described is float:
            return call(builder, "PyFloat_AsDouble", ir.DoubleType(), item)
        value = call(builder, "PyLong_AsLongLong", I64, item)
        return builder.trunc(value, ir.IntType(1)) if described is bool else value


def _entry_module(context: Any, compiled: Any, described: Sequence[Any], ranged: bool) -> Any:
    module = context.create_module(ENTRY)
    function = ir.Function(module, ir.FunctionType(OBJECT, [OBJECT, OBJECT, I64]), ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    ndarray, vector, count = function.args
    fault = cgutils.alloca_once_value(builder, I64(-1))
    state = cgutils.alloca_once(builder, OBJECT)
    unpacker = _Unpacker(context, builder, ndarray)
    kinds = (bool, int, int, *described)
    unpacker.require(count, I64(len(kinds)))
    release, start, stop, *args = (
        unpacker.unpack(unpacker.field(vector, 8 * at, OBJECT), kind) for at, kind in enumerate(kinds)
    )
    callee = context.declare_function(module, compiled.fndesc)
    signature = compiled.signature

    def run(*span: Any) -> Any:
        return context.call_conv.call_function(builder, callee, signature.return_type, signature.args, [*span, *args])[
            1
        ]

    with builder.if_then(release):
        builder.store(call(builder, "PyEval_SaveThread", OBJECT), state)
    if ranged:
        result = run(start, stop)
        if signature.return_type != types.none:
            builder.store(context.cast(builder, result, signature.return_type, types.int64), fault)
    else:
        with cgutils.for_range(builder, stop, start) as loop:
            result = run(loop.index)
            if signature.return_type != types.none:
                with builder.if_then(result, likely=False):
                    builder.store(loop.index, fault)
                    loop.do_break()
    with builder.if_then(release):
        call(builder, "PyEval_RestoreThread", ir.VoidType(), builder.load(state))
    builder.ret(call(builder, "PyLong_FromLongLong", OBJECT, builder.load(fault)))
    return module


def object_code(kernel: Kernel, described: Sequence[Any]) -> bytes:
    typing = registry.cpu_target.typing_context
    context = registry.cpu_target.target_context
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = flags.forceinline = True
    flags.nrt = False
    flags.error_model = "numpy"
    library = context.codegen().create_library(kernel.__name__)
    ranged = takes_range(kernel)
    library.enable_object_caching()
    args = (*[types.int64] * (2 if ranged else 1), *(numba_type(each, LANES) for each in described))
    with global_compiler_lock:
        compiled = compiler.compile_extra(typing, context, _translator().copy(kernel), args, None, flags, {}, library)
        library.add_ir_module(_entry_module(context, compiled, described, ranged))
        library.get_function(compiled.fndesc.llvm_func_name).linkage = "internal"  # so that only the inlined copy stays
        library.finalize()
        return bytes(library._get_compiled_object())
