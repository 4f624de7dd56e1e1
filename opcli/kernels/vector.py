"""A Numba type for a vector of 16 numbers, with its arithmetic.

Explicit vectors keep accumulators in registers, fix the order of every sum, and do not depend on what
the auto-vectoriser notices. LLVM cuts them to the machine's registers (AVX-512, AVX2, NEON). A scalar
beside a vector takes the vector's type, so `v * 0.5` stays float32.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = types.unliteral(dtype)
        super().__init__(f"Vector({self.dtype})")


MASK = Vector(types.boolean)


def llvm_type(dtype: Any) -> Any:
    if isinstance(dtype, types.Float):
        return ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), LANES)
    return ir.VectorType(ir.IntType(1 if dtype == types.boolean else dtype.bitwidth), LANES)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, llvm_type(vector.dtype))


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)


def coerce(context: Any, builder: Any, value: Any, source: Any, dtype: Any) -> Any:
    """`value`, a scalar or a vector of Numba type `source`, as a vector of `dtype`."""
    if not isinstance(source, Vector):
        return broadcast(builder, context.cast(builder, value, source, dtype))
    if source.dtype == dtype:
        return value
    grows = source != MASK and dtype.bitwidth > source.dtype.bitwidth
    if isinstance(source.dtype, types.Float):
        convert = builder.fpext if grows else builder.fptrunc
    elif isinstance(dtype, types.Float):
        convert = builder.uitofp if source == MASK else builder.sitofp
    else:
        convert = builder.zext if source == MASK else builder.sext if grows else builder.trunc
    return convert(value, llvm_type(dtype))


def suffix(vector_type: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def first_vector(*operands: Any) -> Any:
    return next((operand for operand in operands if isinstance(operand, Vector)), None)


def _binary(function: Callable[..., Any], on_floats: str, on_integers: str) -> None:
    compares = not on_floats.isalpha()

    @type_callable(function)
    def typer(context: Any) -> Callable[[Any, Any], Any]:
        def result(a: Any, b: Any) -> Any:
            vector = first_vector(a, b)
            if vector is None or (isinstance(a, Vector) and isinstance(b, Vector) and a != b):
                return None
            return MASK if compares else vector

        return result

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dtype = first_vector(*signature.args).dtype
        a, b = (coerce(context, builder, *pair, dtype) for pair in zip(args, signature.args, strict=True))
        if not compares:
            return getattr(builder, on_floats if isinstance(dtype, types.Float) else on_integers)(a, b)
        if not isinstance(dtype, types.Float):
            return builder.icmp_signed(on_integers, a, b)
        return (builder.fcmp_unordered if on_floats == "!=" else builder.fcmp_ordered)(on_floats, a, b)

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(lower)
    lower_builtin(function, Vector, types.Boolean)(lower)


for _name, _on_floats, _on_integers in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", "sdiv"),
    ("and_", "and", "and_"),
    ("or_", "or", "or_"),
    ("rshift", "ashr", "ashr"),
):
    _binary(getattr(operator, _name), _on_floats, _on_integers)
    _binary(getattr(operator, "i" + _name.rstrip("_")), _on_floats, _on_integers)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _binary(getattr(operator, _name), _symbol, _symbol)


def _unary(function: Callable[..., Any], emit: Callable[[Any, Any], Any]) -> None:
    type_callable(function)(lambda context: lambda a: first_vector(a))
    lower_builtin(function, Vector)(lambda context, builder, signature, args: emit(builder, args[0]))


_unary(operator.neg, lambda builder, v: builder.fneg(v))
_unary(operator.invert, lambda builder, v: builder.not_(v))
_unary(abs, lambda builder, v: call(builder, f"llvm.fabs.{suffix(v.type)}", v.type, v))
