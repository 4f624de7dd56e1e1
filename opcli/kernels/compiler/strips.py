"""The primitives that read and write strips. `kernels/primitives.py` says what each does."""

from collections.abc import Iterator
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from opcli.kernels import LANES
from opcli.kernels.compiler.halves import widen
from opcli.kernels.compiler.matrix import address
from opcli.kernels.compiler.memory import INDICES, as_stored, load_part, prefetch_bytes, storing
from opcli.kernels.compiler.vector import I64, Vector, call, coerce, parts_of, suffix


def _least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _first_entry(builder: Any, matrix: Any, args: Any) -> Any:
    """For the arguments (array, row, column). The row comes last, so that a loop over rows adds only that."""
    width = builder.extract_value(args[0], 2)
    last_start = builder.sub(width, _least(builder, width, I64(matrix.lanes)))
    start = _least(builder, args[2], last_start) if matrix.lanes > LANES else I64(0)  # a narrow row is one strip
    return builder.gep(address(builder, matrix, args[0], I64(0), start), [builder.mul(args[1], width)])


def _pointers(builder: Any, matrix: Any, args: Any) -> Iterator[Any]:
    """A pointer to each part of the strip."""
    width = builder.extract_value(args[0], 2)
    first = _first_entry(builder, matrix, args)
    parts = matrix.lanes // LANES
    for part in range(parts):
        offset = I64(part * LANES)
        if part >= parts - (1 if parts <= 8 else 2):  # as the row is longer than the next shorter strip
            offset = _least(builder, offset, builder.sub(width, I64(LANES)))
        yield builder.bitcast(builder.gep(first, [offset]), Vector(matrix.raw, LANES).llvm.as_pointer())


def _loads(context: Any, builder: Any, signature: Any, args: Any) -> Iterator[Any]:
    """Each part of the strip. Its load is emitted when it is asked for."""
    matrix = signature.args[0]
    if matrix.lanes <= LANES:
        yield load_part(context, builder, signature, (*args[:2], I64(0)))
    else:
        for pointer in _pointers(builder, matrix, args):
            yield widen(context, builder, matrix, builder.load(pointer, align=matrix.itemsize))


def _joined(builder: Any, parts: list[Any]) -> Any:
    return cgutils.pack_array(builder, parts) if len(parts) > 1 else parts[0]


@intrinsic
def load_strip(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _joined(builder, list(_loads(context, builder, signature, args)))

    return Vector(array.dtype, array.lanes)(array, *INDICES), emit


@intrinsic
def add_strip(typing: Any, array: Any, row: Any, column: Any, weight: Any, sums: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = Vector(sums.dtype, min(sums.lanes, LANES))
        factor = coerce(context, builder, args[3], weight, kind)
        pairs = zip(_loads(context, builder, signature, args), parts_of(builder, args[4]), strict=True)
        name = f"llvm.fmuladd.{suffix(kind.llvm)}"
        return _joined(builder, [call(builder, name, kind.llvm, part, factor, total) for part, total in pairs])

    return Vector(array.dtype, array.lanes)(array, *INDICES, weight, sums), emit


@intrinsic
def store_strip(typing: Any, array: Any, row: Any, column: Any, value: Any, stop: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if array.lanes <= LANES:
            return storing(True)(context, builder, signature, args)
        for part, pointer in zip(parts_of(builder, args[3]), _pointers(builder, array, args), strict=True):
            stored = as_stored(context, builder, array, part, Vector(value.dtype, LANES))
            builder.store(stored, pointer, array.itemsize)

    return types.void(array, *INDICES, value, types.int64), emit


@intrinsic
def prefetch_strip(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = _first_entry(builder, array, args)
        entries = _least(builder, builder.extract_value(args[0], 2), I64(array.lanes))
        prefetch_bytes(builder, first, array.lanes * array.itemsize)
        prefetch_bytes(builder, builder.gep(first, [builder.sub(entries, I64(1))]), 1)

    return types.void(array, *INDICES), emit
