"""float16 and bfloat16, which arrays hold as bits and kernels compute with as float32."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from opcli.kernels.compiler.vector import I32, like, on_gpu, parts_of

I16 = ir.IntType(16)
SINGLE = ir.FloatType()
INFINITY = 0x7F800000  # the bits of float32's


def _has_float16(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def _in_ptx(builder: Any, value: Any, result: Any, instruction: str, registers: str) -> Any:
    """An instruction on a scalar, or on each lane."""
    is_vector = isinstance(value.type, ir.VectorType)
    signature = ir.FunctionType(result, [value.type.element if is_vector else value.type])
    convert = ir.InlineAsm(signature, f"{instruction} $0, $1;", registers)
    if not is_vector:
        return builder.call(convert, [value])
    lanes = ir.Constant(like(value.type, result), ir.Undefined)
    for at in map(I32, range(value.type.count)):
        lanes = builder.insert_element(lanes, builder.call(convert, [builder.extract_element(value, at)]), at)
    return lanes


def _from_float16(context: Any, builder: Any, bits: Any) -> Any:
    single = like(bits.type, SINGLE)
    words = like(bits.type, I32)
    if on_gpu(builder):
        return _in_ptx(builder, bits, SINGLE, "cvt.f32.f16", "=f,h")
    if _has_float16(context):
        return builder.fpext(builder.bitcast(bits, like(bits.type, ir.HalfType())), single)
    # Move exponent and fraction into place; the product mends the bias, of subnormals too.
    wide = builder.zext(bits, words)
    size = builder.shl(builder.and_(wide, words(0x7FFF)), words(13))
    scaled = builder.bitcast(builder.fmul(builder.bitcast(size, single), single(2.0**112)), words)
    is_finite = builder.icmp_unsigned("<", size, words(0x7C00 << 13))
    sign = builder.shl(builder.and_(wide, words(0x8000)), words(16))
    return builder.bitcast(
        builder.or_(builder.select(is_finite, scaled, builder.or_(size, words(INFINITY))), sign), single
    )


def _shifted_to_even(builder: Any, bits: Any, places: int) -> Any:
    """`bits >> places`, rounded to the nearest and on a tie to the even."""
    words = bits.type
    is_odd = builder.and_(builder.lshr(bits, words(places)), words(1))
    return builder.lshr(builder.add(builder.add(bits, words((1 << places - 1) - 1)), is_odd), words(places))


def _to_float16(context: Any, builder: Any, value: Any) -> Any:
    words = like(value.type, I32)
    if on_gpu(builder):
        return _in_ptx(builder, value, I16, "cvt.rn.f16.f32", "=h,f")
    if _has_float16(context):
        return builder.bitcast(builder.fptrunc(value, like(value.type, ir.HalfType())), like(value.type, I16))
    bits = builder.bitcast(value, words)
    size = builder.and_(bits, words(0x7FFFFFFF))
    normal = _shifted_to_even(builder, builder.sub(size, words(112 << 23)), 13)
    # Beside 0.5, the last bit of a float32 is worth the smallest float16. So that sum rounds a subnormal.
    beside_half = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), value.type(0.5)), words)
    result = builder.and_(beside_half, words(0x7FF))
    for least, found in ((113 << 23, normal), (143 << 23, words(0x7C00)), (INFINITY + 1, words(0x7E00))):
        result = builder.select(builder.icmp_unsigned(">=", size, words(least)), found, result)
    sign = builder.and_(builder.lshr(bits, words(16)), words(0x8000))
    return builder.trunc(builder.or_(result, sign), like(value.type, I16))


def widen(context: Any, builder: Any, matrix: Any, raw: Any) -> Any:
    """A stored scalar or vector, in the type in which it is computed."""
    if isinstance(raw.type, ir.ArrayType):
        return cgutils.pack_array(builder, [widen(context, builder, matrix, part) for part in parts_of(builder, raw)])
    if matrix.stored == "bfloat16":
        words = like(raw.type, I32)
        return builder.bitcast(builder.shl(builder.zext(raw, words), words(16)), like(raw.type, SINGLE))
    return _from_float16(context, builder, raw) if matrix.stored == "float16" else raw


def narrow(context: Any, builder: Any, matrix: Any, value: Any) -> Any:
    """A computed scalar or vector, rounded to the type in which it is stored."""
    if matrix.stored == "bfloat16":
        words = like(value.type, I32)
        rounded = _shifted_to_even(builder, builder.bitcast(value, words), 16)
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, words(0x7FC0), rounded), like(value.type, I16))
    return _to_float16(context, builder, value) if matrix.stored == "float16" else value
