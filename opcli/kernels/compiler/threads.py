"""The primitives with which the CPU's threads work together. `kernels/primitives.py` says what each does."""

import time
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from opcli.kernels.compiler.matrix import address
from opcli.kernels.compiler.vector import I32, I64, call

WORD = types.int64
ORDER = "seq_cst"
RANGE = ir.FunctionType(I64, [cgutils.voidptr_t, I64, I64])
"""What runs a kernel on a range: (parcel, start, stop). A parcel begins with its address."""


@intrinsic
def atomic_add(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", address(builder, array, *args[:3]), args[3], ORDER)

    return WORD(array, WORD, WORD, WORD), emit


@intrinsic
def atomic_read(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(address(builder, array, *args), ORDER, 8)

    return WORD(array, WORD, WORD), emit


@intrinsic
def compare_and_swap(typing: Any, array: Any, row: Any, column: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(address(builder, array, *args[:3]), *args[3:], ORDER), 1)

    return types.boolean(array, WORD, WORD, WORD, WORD), emit


@intrinsic
def nanoseconds(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
        seconds, fraction = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, I64(10**9)), fraction)

    return WORD(), emit


@intrinsic
def yield_core(typing: Any) -> Any:
    return types.int32(), lambda context, builder, *_: call(builder, "sched_yield", I32)


@intrinsic
def acquire(typing: Any, lock: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "PyThread_acquire_lock", I32, builder.inttoptr(args[0], cgutils.voidptr_t), I32(1))

    return types.void(WORD), emit


@intrinsic
def release(typing: Any, lock: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, "PyThread_release_lock", ir.VoidType(), builder.inttoptr(args[0], cgutils.voidptr_t))

    return types.void(WORD), emit


@intrinsic
def run_parcel(typing: Any, parcel: Any, start: Any, stop: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = address(builder, parcel, args[0], I64(0), I64(0))
        function = builder.inttoptr(builder.load(first), RANGE.as_pointer())
        return builder.call(function, [builder.bitcast(first, cgutils.voidptr_t), *args[1:]])

    return WORD(parcel, WORD, WORD), emit
