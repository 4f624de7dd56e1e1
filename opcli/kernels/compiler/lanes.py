"""The primitives that work across the lanes of a vector. `kernels/primitives.py` says what each does."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from opcli.kernels import LANES
from opcli.kernels.compiler.vector import (
    I32,
    I64,
    Vector,
    call,
    coerce,
    element_type,
    first_vector,
    lane_by_lane,
    on_gpu,
    parts_of,
    shuffle,
    suffix,
)


@intrinsic
def cast(typing: Any, value: Any, like: Any) -> Any:
    is_type = isinstance(like, types.NumberClass)
    result = Vector(like.instance_type, value.lanes) if is_type else Vector(like.dtype, like.lanes)

    @lane_by_lane
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return coerce(context, builder, args[0], signature.args[0], signature.return_type)

    return result(value, like), emit


@intrinsic
def positions(typing: Any, like: Any) -> Any:
    result = Vector(types.int32, like.lanes)
    return result(like), lambda *_: ir.Constant(result.llvm, list(range(like.lanes)))


@intrinsic
def lane(typing: Any, vector: Any, position: Any) -> Any:
    return vector.dtype(vector, types.int32), lambda context, builder, _, args: builder.extract_element(*args)


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    result = first_vector(a, b)

    @lane_by_lane
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        yes, no = (coerce(context, builder, args[at], signature.args[at], signature.return_type) for at in (1, 2))
        return builder.select(args[0], yes, no)

    return result(mask, a, b), emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    @lane_by_lane
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = signature.return_type
        terms = [coerce(context, builder, *pair, result) for pair in zip(args, signature.args, strict=True)]
        if on_gpu(builder):  # NVVM fuses these itself
            return builder.fadd(builder.fmul(*terms[:2]), terms[2])
        return call(builder, f"llvm.fmuladd.{suffix(result.llvm)}", result.llvm, *terms)

    return c(a, b, c), emit


class _BFloat(ir.Type):
    """llvmlite lacks this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


@intrinsic
def add_pair_products(typing: Any, pairs: Any, pair: Any, sums: Any) -> Any:
    @lane_by_lane
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = ir.VectorType(_BFloat(), 2 * LANES)
        factors = args[0], coerce(context, builder, args[1], pair, signature.args[0])
        terms = (builder.bitcast(factor, halves) for factor in factors)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", args[2].type, args[2], *terms)

    return sums(pairs, pair, sums), emit


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        halves = (shuffle(builder, vector, vector, list(range(at, at + half))) for at in (0, half))
        vector = combine(*halves)
    return builder.extract_element(vector, I32(0))


@intrinsic
def any_of(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if on_gpu(builder):
            return _fold(builder, args[0], builder.or_)
        bits = ir.IntType(mask.lanes)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], bits), bits(0))

    return types.boolean(mask), emit


def _bit_counter(emit: Callable[[Any, Any], Any]) -> Any:
    """A primitive on a mask, whose lanes `emit` gets as the bits of an int64."""

    def typer(typing: Any, mask: Any) -> Any:
        def from_mask(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), I64))

        return types.int64(mask), from_mask

    return intrinsic(typer)


count_of = _bit_counter(lambda builder, bits: builder.ctpop(bits))
first_of = _bit_counter(lambda builder, bits: builder.cttz(bits, cgutils.false_bit))
last_of = _bit_counter(lambda builder, bits: builder.sub(I64(63), builder.ctlz(bits, cgutils.false_bit)))


@intrinsic
def sum_of_parts(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = parts_of(builder, args[0])
        while len(parts) > 1:
            parts = [*parts[2:], builder.fadd(*parts[:2])]
        return parts[0]

    return Vector(vector.dtype, min(vector.lanes, LANES))(vector), emit


@intrinsic
def rotated(typing: Any, vector: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(vector.llvm, 2))
        builder.store(cgutils.pack_array(builder, [args[0], args[0]]), room)
        first = builder.gep(builder.bitcast(room, element_type(vector.dtype).as_pointer()), [args[1]])
        return builder.load(builder.bitcast(first, vector.llvm.as_pointer()), align=vector.dtype.bitwidth // 8)

    return vector(vector, types.int64), emit


@intrinsic
def hidden(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        nothing = ir.InlineAsm(ir.FunctionType(I64, [I64]), "", "=r,0")
        return builder.call(nothing, args, attrs=("readnone", "nounwind"))

    return types.int64(types.int64), emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, args[0], builder.fadd if isinstance(vector.dtype, types.Float) else builder.add)

    return vector.dtype(vector), emit


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return vector.dtype(vector), emit


@intrinsic
def totals(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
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
