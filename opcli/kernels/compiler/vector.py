"""A Numba type for a vector of numbers, with its arithmetic.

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

from opcli.kernels import LANES

I32, I64 = ir.IntType(32), ir.IntType(64)


def on_gpu(builder: Any) -> bool:
    return "nvptx" in builder.module.triple


def element_type(dtype: Any) -> Any:
    if isinstance(dtype, types.Float):
        return ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
    return ir.IntType(1 if dtype == types.boolean else dtype.bitwidth)


def like(model: Any, element: Any) -> Any:
    """The LLVM type `element`, or a vector of it if `model` is one."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = types.unliteral(dtype)
        self.lanes = lanes
        super().__init__(f"Vector({self.dtype}, {lanes})")

    @property
    def llvm(self) -> Any:
        """A long vector is an array of parts, since LLVM keeps only powers of two in registers."""
        part = ir.VectorType(element_type(self.dtype), min(self.lanes, LANES))
        return part if self.lanes <= LANES else ir.ArrayType(part, self.lanes // LANES)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)


def coerce(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """`value`, a scalar or a vector of the Numba type `source`, as a `target`."""
    if not isinstance(source, Vector):
        return broadcast(builder, context.cast(builder, value, source, target.dtype), target.lanes)
    if source.llvm == target.llvm:
        return value
    signed = getattr(source.dtype, "signed", False)
    grows = source.dtype == types.boolean or target.dtype.bitwidth > source.dtype.bitwidth
    if isinstance(source.dtype, types.Float) and isinstance(target.dtype, types.Float):
        convert = builder.fpext if grows else builder.fptrunc
    elif isinstance(source.dtype, types.Float):
        convert = builder.fptosi
    elif isinstance(target.dtype, types.Float):
        convert = builder.sitofp if signed else builder.uitofp
    else:
        convert = builder.trunc if not grows else builder.sext if signed else builder.zext
    return convert(value, target.llvm)


def suffix(vector_type: Any) -> str:
    """How LLVM spells a vector type in the name of an intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def parts_of(builder: Any, vector: Any) -> list[Any]:
    return list(cgutils.unpack_tuple(builder, vector)) if isinstance(vector.type, ir.ArrayType) else [vector]


def lane_by_lane(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an operation in which no lane meets another take long vectors, a part at a time."""

    def emit_parts(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if signature.return_type.lanes <= LANES:
            return emit(context, builder, signature, args)
        result, *kinds = (
            Vector(kind.dtype, LANES) if isinstance(kind, Vector) else kind
            for kind in (signature.return_type, *signature.args)
        )
        parts = []
        for at in range(signature.return_type.lanes // LANES):
            pairs = zip(args, kinds, strict=True)
            values = [builder.extract_value(arg, at) if isinstance(kind, Vector) else arg for arg, kind in pairs]
            parts.append(emit(context, builder, result(*kinds), values))
        return cgutils.pack_array(builder, parts)

    return emit_parts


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
            return Vector(types.boolean, vector.lanes) if compares else vector

        return result

    @lane_by_lane
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = first_vector(*signature.args)
        dtype = vector.dtype
        a, b = (coerce(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True))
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
    lower_builtin(function, Vector)(lane_by_lane(lambda context, builder, signature, args: emit(builder, args[0])))


def _magnitude(builder: Any, vector: Any) -> Any:
    bits = like(vector.type, I32 if isinstance(vector.type.element, ir.FloatType) else I64)
    unsigned = builder.and_(builder.bitcast(vector, bits), bits(2 ** (bits.element.width - 1) - 1))
    return builder.bitcast(unsigned, vector.type)


_unary(operator.neg, lambda builder, v: builder.fsub(v.type(-0.0), v))
_unary(operator.invert, lambda builder, v: builder.not_(v))
_unary(abs, _magnitude)
