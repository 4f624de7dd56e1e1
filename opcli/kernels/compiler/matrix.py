"""The Numba type of a kernel's array: an address and two sizes.

Numba's own arrays know neither float16 nor bfloat16, and test each index for being negative.
"""

import operator
from typing import Any

from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, lower_getattr, models, register_model, type_callable

from opcli.host import HALF_TYPES
from opcli.kernels.compiler.halves import narrow, widen
from opcli.kernels.compiler.vector import I64, element_type, on_gpu
from opcli.kernels.signature import ArrayType, Scratch, TupleType

GLOBAL_MEMORY = 1  # a GPU's address space
SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


class Matrix(types.Type):
    """An array in a kernel. One with a single axis counts as a column."""

    def __init__(self, stored: str, ndim: int, lanes: int) -> None:
        self.stored = stored
        self.ndim = ndim
        self.lanes = lanes
        self.raw = getattr(types, "uint16" if stored in HALF_TYPES else "uint8" if stored == "bool" else stored)
        self.dtype = types.float32 if stored in HALF_TYPES else self.raw
        self.itemsize = self.raw.bitwidth // 8
        super().__init__(f"Matrix({stored}, {ndim}, {lanes})")


class Absent(Matrix):
    """None. Code that reads it must compile, though it never runs, so it reads as bytes."""

    def __init__(self, lanes: int) -> None:
        super().__init__("uint8", 2, lanes)
        self.name = f"Absent({lanes})"


@register_model(Matrix)
@register_model(Absent)
class _Model(models.StructModel):
    def __init__(self, manager: Any, matrix: Matrix) -> None:
        super().__init__(manager, matrix, [(field, types.int64) for field in ("address", "rows", "columns")])


def is_scratch(described: Any) -> bool:
    return isinstance(described, TupleType) and described.kind is Scratch


def numba_type(described: Any, lanes: int) -> Any:
    if isinstance(described, ArrayType):
        return Matrix(described.dtype, described.ndim, lanes)
    if is_scratch(described):
        return numba_type(described.fields[0], lanes)
    if isinstance(described, TupleType):
        return types.BaseTuple.from_types([numba_type(each, lanes) for each in described.fields], described.kind)
    return Absent(lanes) if described is None else SCALARS[described]


def address(builder: Any, matrix: Matrix, value: Any, row: Any, column: Any) -> Any:
    """Of an entry. On a GPU it points into global memory, which spares each access a test of its address space."""
    space = GLOBAL_MEMORY if on_gpu(builder) else 0
    start = builder.inttoptr(builder.extract_value(value, 0), element_type(matrix.raw).as_pointer(space))
    position = builder.mul(row, builder.extract_value(value, 2)) if matrix.ndim == 2 else row
    return builder.gep(start, [builder.add(position, column)])


def _entry(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    matrix, index = signature.args[:2]
    if not isinstance(index, types.BaseTuple):
        return address(builder, matrix, args[0], I64(0), context.cast(builder, args[1], index, types.int64))
    pairs = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
    return address(builder, matrix, args[0], *(context.cast(builder, *pair, types.int64) for pair in pairs))


def _scalar_type(matrix: Matrix) -> Any:
    if isinstance(matrix, Absent):
        return types.boolean  # which widens nothing that it is combined with
    return matrix.dtype if isinstance(matrix.dtype, types.Float) else types.int64


type_callable(operator.getitem)(lambda _: lambda m, index: _scalar_type(m) if isinstance(m, Matrix) else None)
type_callable(operator.setitem)(lambda _: lambda m, index, value: types.none if isinstance(m, Matrix) else None)
type_callable(len)(lambda _: lambda m: types.int64 if isinstance(m, Matrix) else None)


@lower_builtin(operator.getitem, Matrix, types.Any)
def _getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    matrix = signature.args[0]
    value = widen(context, builder, matrix, builder.load(_entry(context, builder, signature, args)))
    return context.cast(builder, value, matrix.dtype, signature.return_type)


@lower_builtin(operator.setitem, Matrix, types.Any, types.Any)
def _setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].dtype)
    builder.store(narrow(context, builder, signature.args[0], value), _entry(context, builder, signature, args))
    return context.get_dummy_value()


@lower_builtin(len, Matrix)
def _len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = Matrix

    def generic_resolve(self, matrix: Matrix, name: str) -> Any:
        return {"shape": types.UniTuple(types.int64, 2), "itemsize": types.int64}.get(name)


@lower_getattr(Matrix, "shape")
def _shape(context: Any, builder: Any, matrix: Matrix, value: Any) -> Any:
    return cgutils.pack_array(builder, [builder.extract_value(value, at) for at in (1, 2)])


@lower_getattr(Matrix, "itemsize")
def _itemsize(context: Any, builder: Any, matrix: Matrix, value: Any) -> Any:
    return I64(matrix.itemsize)
