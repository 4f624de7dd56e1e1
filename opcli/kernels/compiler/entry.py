"""The two functions around a CPU kernel: one runs a range, and the other takes Python's own objects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from opcli.host import named_dtype
from opcli.kernels import LANES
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
from opcli.kernels.compiler.matrix import is_scratch, numba_type
from opcli.kernels.compiler.threads import RANGE
from opcli.kernels.compiler.vector import I32, I64, call
from opcli.kernels.signature import DONE, ENTRY, MISMATCH, NO_MEMORY, PARCEL_BYTES, ArrayType, TupleType

OBJECT = cgutils.voidptr_t
I8 = ir.IntType(8)
LINE = 64  # bytes
SPARE = 8 * LANES  # bytes after each scratch matrix


class _Unpacker:
    """Emits the code that turns Python objects into a kernel's arguments, or returns MISMATCH."""

    def __init__(self, context: Any, builder: Any, ndarray: Any, lanes: int) -> None:
        self.context = context
        self.builder = builder
        self.ndarray = ndarray
        self.lanes = lanes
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
        if isinstance(described, TupleType):
            is_tuple = call(
                builder, "PyType_IsSubtype", I32, self.field(item, TYPE, OBJECT), self.symbol("PyTuple_Type")
            )
            self.require(is_tuple, I32(1))
            self.require(call(builder, "PyTuple_Size", I64, item), I64(len(described.fields)))
            items = [call(builder, "PyTuple_GetItem", OBJECT, item, I64(at)) for at in range(len(described.fields))]
            values = list(map(self.unpack, items, described.fields))
            if is_scratch(described):  # it gets its address for each range
                return cgutils.make_anonymous_struct(builder, [I64(0), *values[1:]])
            return self.context.make_tuple(builder, numba_type(described, self.lanes), values)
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


def _scratches(described: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[list[int], int]]:
    """Where each scratch matrix lies among nested arguments, and the bytes of its entries."""
    if is_scratch(described):
        yield list(path), named_dtype(described.fields[0].dtype).itemsize
    elif isinstance(described, TupleType):
        for at, field in enumerate(described.fields):
            yield from _scratches(field, (*path, at))


def _with_scratch(builder: Any, args: Any, described: TupleType) -> tuple[Any, Any]:
    """The arguments with an address for each scratch matrix, and the memory to free, if there is any."""
    size = I64(0)
    starts = []
    for path, itemsize in _scratches(described):
        starts.append((path, size))
        entries = builder.mul(builder.extract_value(args, [*path, 1]), builder.extract_value(args, [*path, 2]))
        size = builder.and_(
            builder.add(builder.add(size, builder.mul(entries, I64(itemsize))), I64(SPARE + LINE - 1)), I64(-LINE)
        )
    if not starts:
        return args, None
    room = call(builder, "malloc", OBJECT, builder.add(size, I64(LINE)))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, room)):
        builder.ret(I64(NO_MEMORY))
    first = builder.and_(builder.add(builder.ptrtoint(room, I64), I64(LINE - 1)), I64(-LINE))
    for path, start in starts:
        args = builder.insert_value(args, builder.add(first, start), [*path, 0])
    return args, room


def _range_function(context: Any, module: Any, compiled: Any, parcel_type: Any, described: TupleType) -> Any:
    function = ir.Function(module, RANGE, "opcli_range")
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    parcel, start, stop = function.args
    fault = cgutils.alloca_once_value(builder, I64(DONE))
    packed = builder.extract_value(builder.load(builder.bitcast(parcel, parcel_type.as_pointer())), 1)
    packed, room = _with_scratch(builder, packed, described)
    args = cgutils.unpack_tuple(builder, packed, len(described.fields))
    callee = context.declare_function(module, compiled.fndesc)
    returned = compiled.signature.return_type

    def run(*span: Any) -> Any:
        _, result = context.call_conv.call_function(builder, callee, returned, compiled.signature.args, [*span, *args])
        return result

    if len(compiled.signature.args) == len(args) + 2:  # the kernel takes a range
        result = run(start, stop)
        if returned != types.none:
            builder.store(context.cast(builder, result, returned, types.int64), fault)
    else:
        with cgutils.for_range(builder, stop, start) as loop:
            result = run(loop.index)
            if returned != types.none:
                with builder.if_then(result, likely=False):
                    builder.store(loop.index, fault)
                    loop.do_break()
    if room:
        call(builder, "free", ir.VoidType(), room)
    builder.ret(builder.load(fault))
    return function


def entry_module(context: Any, compiled: Any, described: TupleType, lanes: int) -> Any:
    """`native.py` says what the entry takes."""
    module = context.create_module(ENTRY)
    parcel_type = ir.LiteralStructType([RANGE.as_pointer(), context.get_value_type(numba_type(described, lanes))])
    if context.get_abi_sizeof(parcel_type) > PARCEL_BYTES:
        raise TypeError(f"a kernel's arguments may take {PARCEL_BYTES} bytes at most")
    run_range = _range_function(context, module, compiled, parcel_type, described)
    function = ir.Function(module, ir.FunctionType(OBJECT, [OBJECT, OBJECT, I64]), ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    ndarray, vector, count = function.args
    own_parcel = cgutils.alloca_once(builder, parcel_type)
    state = cgutils.alloca_once(builder, OBJECT)
    unpacker = _Unpacker(context, builder, ndarray, lanes)
    kinds = (int, bool, int, int, described)
    unpacker.require(count, I64(len(kinds)))
    given_parcel, release, start, stop, args = (
        unpacker.unpack(unpacker.field(vector, 8 * at, OBJECT), kind) for at, kind in enumerate(kinds)
    )
    only_packs = builder.icmp_unsigned("!=", given_parcel, I64(0))
    parcel = builder.select(only_packs, builder.inttoptr(given_parcel, own_parcel.type), own_parcel)
    builder.store(cgutils.make_anonymous_struct(builder, [run_range, args]), parcel)
    with builder.if_then(only_packs):
        builder.ret(call(builder, "PyLong_FromLongLong", OBJECT, I64(DONE)))
    with builder.if_then(release):
        builder.store(call(builder, "PyEval_SaveThread", OBJECT), state)
    fault = builder.call(run_range, [builder.bitcast(parcel, OBJECT), start, stop])
    with builder.if_then(release):
        call(builder, "PyEval_RestoreThread", ir.VoidType(), builder.load(state))
    builder.ret(call(builder, "PyLong_FromLongLong", OBJECT, fault))
    return module
