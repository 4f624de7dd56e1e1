"""Loads, stores, selections and reductions of vectors, for use inside kernels.

Arrays are two-dimensional and C-contiguous. `load` and `store` stop at the end of the row, so one loop
`for column in range(0, width, LANES)` serves every width.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from opcli.kernels.vector import (
    I32,
    LANES,
    MASK,
    Vector,
    broadcast,
    call,
    coerce,
    first_vector,
    llvm_type,
    shuffle,
    suffix,
)

__all__ = ["LANES"]
I64 = ir.IntType(64)


def _is_matrix(array: Any) -> bool:
    return isinstance(array, types.Array) and array.ndim == 2 and array.layout == "C"


def _address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """For the arguments (array, row, column, ...): the element's address, and the elements left in its row."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    width = builder.extract_value(array.shape, 1)
    position = builder.add(builder.mul(args[1], width), args[2])
    return builder.gep(array.data, [position]), builder.sub(width, args[2])


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


def _emit_load(context: Any, builder: Any, signature: Any, args: Any, fill: Any) -> Any:
    address, left = _address(context, builder, signature, args)
    address, align = builder.bitcast(address, fill.type.as_pointer()), signature.args[0].dtype.bitwidth // 8
    with builder.if_else(builder.icmp_signed(">=", left, I64(LANES)), likely=True) as (whole, part):
        with whole:
            all_lanes = builder.load(address, align=align), builder.block
        with part:
            name, mask = f"llvm.masked.load.{suffix(fill.type)}.p0", _first_lanes(builder, left)
            some_lanes = call(builder, name, fill.type, address, I32(align), mask, fill), builder.block
    result = builder.phi(fill.type)
    result.add_incoming(*all_lanes)
    result.add_incoming(*some_lanes)
    return result


@intrinsic
def load(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column:column + LANES]`, with zeros past the end of the row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(context, builder, signature, args, ir.Constant(llvm_type(array.dtype), None))

    return (Vector(array.dtype)(array, types.int64, types.int64), emit) if _is_matrix(array) else None


@intrinsic
def load_or(typing: Any, array: Any, row: Any, column: Any, fill: Any) -> Any:
    """As `load`, with `fill` past the end of the row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(context, builder, signature, args, broadcast(builder, args[3]))

    result = Vector(array.dtype)(array, types.int64, types.int64, array.dtype)
    return (result, emit) if _is_matrix(array) else None


def _emit_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """For the arguments (array, row, column, value), and perhaps the row `stop` up to which it may spill."""
    array = signature.args[0]
    vector = coerce(context, builder, args[3], signature.args[3], array.dtype)
    address, left = _address(context, builder, signature, args)
    address, align, room = builder.bitcast(address, vector.type.as_pointer()), array.dtype.bitwidth // 8, left
    if len(args) > 4:
        room = builder.sub(builder.mul(builder.sub(args[4], args[1]), builder.add(left, args[2])), args[2])
    with builder.if_else(builder.icmp_signed(">=", room, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(vector, address, align=align)
        with part:
            name = f"llvm.masked.store.{suffix(vector.type)}.p0"
            call(builder, name, ir.VoidType(), vector, address, I32(align), _first_lanes(builder, left))


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """`array[row, column:column + LANES] = value`, rounded to the array's type."""
    usable = _is_matrix(array) and array.mutable
    return (types.void(array, types.int64, types.int64, value), _emit_store) if usable else None


@intrinsic
def store_over(typing: Any, array: Any, row: Any, column: Any, value: Any, stop: Any) -> Any:
    """As `store`, where all that follows up to the row `stop` is yet to be written, and so may be spoilt.

    Stopping at the end of a row takes a masked store, which costs tens of cycles on many processors.
    """
    usable = _is_matrix(array) and array.mutable
    return (types.void(array, types.int64, types.int64, value, types.int64), _emit_store) if usable else None


@intrinsic
def load_whole(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """As `load`, without its test, for a vector that is known to lie inside the row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, args)[0], llvm_type(array.dtype).as_pointer())
        return builder.load(address, align=array.dtype.bitwidth // 8)

    return (Vector(array.dtype)(array, types.int64, types.int64), emit) if _is_matrix(array) else None


def _whole_store(past_cache: bool) -> Any:
    def store_whole(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector = coerce(context, builder, args[3], value, array.dtype)
            address = builder.bitcast(_address(context, builder, signature, args)[0], vector.type.as_pointer())
            instruction = builder.store(vector, address, align=64 if past_cache else array.dtype.bitwidth // 8)
            if past_cache:
                instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

        usable = _is_matrix(array) and array.mutable
        return (types.void(array, types.int64, types.int64, value), emit) if usable else None

    return intrinsic(store_whole)


store_whole = _whole_store(False)
# This needs an address that is a multiple of 64, and goes past the cache, so the line is not read first. It needs no
# fence: the lock that a thread takes when it leaves its kernel drains such stores.
stream = _whole_store(True)


@intrinsic
def until_aligned(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """The number of elements from `array[row, column]` to the next multiple of 64 bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.ptrtoint(_address(context, builder, signature, args)[0], I64)
        return builder.udiv(builder.and_(builder.neg(address), I64(63)), I64(array.dtype.bitwidth // 8))

    return types.int64(array, types.int64, types.int64), emit


def _prefetcher(whole_vector: bool) -> Any:
    def prefetch(typing: Any, array: Any, row: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address = builder.bitcast(_address(context, builder, signature, args)[0], ir.IntType(8).as_pointer())
            for offset in range(0, LANES * array.dtype.bitwidth // 8 if whole_vector else 1, 64):
                call(
                    builder,
                    "llvm.prefetch.p0",
                    ir.VoidType(),
                    builder.gep(address, [I64(offset)]),
                    *map(I32, (0, 3, 1)),
                )

        return types.void(array, types.int64, types.int64), emit

    return intrinsic(prefetch)


# These start to fetch `array[row, column]`, or the vector there. Any position is harmless, also one outside.
prefetch, prefetch_vector = _prefetcher(False), _prefetcher(True)


@intrinsic
def cast(typing: Any, value: Any, like: Any) -> Any:
    """A scalar or vector as a vector of the type `like` (np.float64, say), or of that array's type."""
    dtype = like.instance_type if isinstance(like, types.NumberClass) else like.dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return coerce(context, builder, args[0], value, dtype)

    return Vector(dtype)(value, like), emit


@intrinsic
def lanes(typing: Any) -> Any:
    """0, 1, ... 15."""
    return Vector(types.int64)(), lambda *_: ir.Constant(llvm_type(types.int64), list(range(LANES)))


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = first_vector(a, b)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        yes = coerce(context, builder, args[1], a, vector.dtype)
        return builder.select(args[0], yes, coerce(context, builder, args[2], b, vector.dtype))

    return vector(mask, a, b), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in the type of `c`, and fused where the machine can."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms = [coerce(context, builder, *pair, c.dtype) for pair in zip(args, (a, b, c), strict=True)]
        return call(builder, f"llvm.fmuladd.{suffix(terms[2].type)}", terms[2].type, *terms)

    return c(a, b, c), emit


@intrinsic
def any_of(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], bits), bits(0))

    return types.boolean(MASK), emit


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        halves = (shuffle(builder, vector, vector, list(range(at, at + half))) for at in (0, half))
        vector = combine(*halves)
    return builder.extract_element(vector, I32(0))


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, args[0], builder.fadd if isinstance(vector.dtype, types.Float) else builder.add)

    return vector.dtype(vector), emit


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    """The largest lane of a vector that holds no NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return vector.dtype(vector), emit


@intrinsic
def totals(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The `total` of four vectors as a tuple, in under half the instructions of four calls."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def halve(first: Any, second: Any, size: int, count: int) -> Any:
            """Add the two halves of each run of `size` lanes, among the first `count` of both vectors."""
            low = [lane for lane in range(count) if lane % size < size // 2]
            high = [lane + size // 2 for lane in low]
            return builder.fadd(shuffle(builder, first, second, low), shuffle(builder, first, second, high))

        sums = halve(halve(args[0], args[1], 16, 32), halve(args[2], args[3], 16, 32), 8, 32)
        sums = halve(sums, sums, 4, 16)
        sums = halve(sums, sums, 2, 8)
        values = [builder.extract_element(sums, I32(lane)) for lane in range(4)]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(a.dtype, 4)(a, a, a, a), emit
