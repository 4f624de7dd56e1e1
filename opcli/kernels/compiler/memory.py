"""The primitives that read and write arrays. `kernels/primitives.py` says what each does."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from opcli.kernels import LANES
from opcli.kernels.compiler.halves import narrow, widen
from opcli.kernels.compiler.matrix import Absent, Matrix, address
from opcli.kernels.compiler.vector import I32, I64, Vector, broadcast, call, coerce, on_gpu, suffix
from opcli.kernels.processor import has_feature

INDICES = types.int64, types.int64


def _locate(builder: Any, signature: Any, args: Any) -> tuple[Any, Any, int]:
    """For the arguments (array, row, column, ...): the vector's address, the entries left in its row, its alignment."""
    matrix = signature.args[0]
    entry = address(builder, matrix, *args[:3])
    pointer = builder.bitcast(entry, Vector(matrix.raw, matrix.lanes).llvm.as_pointer(entry.type.addrspace))
    align = min(matrix.lanes * matrix.itemsize, 16) if on_gpu(builder) else matrix.itemsize
    return pointer, builder.sub(builder.extract_value(args[0], 2), args[2]), align


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, I32), lanes))


def _load_in_words(builder: Any, pointer: Any, raw: Any) -> Any:
    """PTX has no vector of eight, so 16 bytes of 16-bit numbers take one load only as four words."""
    words = builder.load(builder.bitcast(pointer, ir.VectorType(I32, 4).as_pointer(pointer.type.addrspace)), align=16)
    result = ir.Constant(raw, ir.Undefined)
    for at in range(8):
        half = builder.lshr(builder.extract_element(words, I32(at // 2)), I32(16 * (at % 2)))
        result = builder.insert_element(result, builder.trunc(half, raw.element), I32(at))
    return result


def load_part(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The rest of a row, which has at most a vector's entries. The further lanes hold anything."""
    matrix = signature.args[0]
    pointer, left, align = _locate(builder, signature, args)
    raw = Vector(matrix.raw, matrix.lanes).llvm
    mask = _first_lanes(builder, left, matrix.lanes)

    def masked() -> Any:
        return call(builder, f"llvm.masked.load.{suffix(raw)}.p0", raw, pointer, I32(align), mask, raw(None))

    if has_feature("avx512bw"):  # elsewhere a masked load is slow, and scalar for 16 bits
        return widen(context, builder, matrix, masked())
    # A load that stays inside the array may pass the row's end.
    rows_after = builder.sub(builder.sub(builder.extract_value(args[0], 1), args[1]), I64(1))
    room = builder.add(left, builder.mul(rows_after, builder.extract_value(args[0], 2)))
    bits = cgutils.alloca_once(builder, raw)
    with builder.if_else(builder.icmp_signed(">=", room, I64(matrix.lanes)), likely=True) as (inside, last):
        with inside:
            builder.store(builder.load(pointer, align=align), bits)
        with last:
            builder.store(masked(), bits)
    return widen(context, builder, matrix, builder.load(bits))


def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """With a fourth argument, which fills the lanes past it, the load stops at the end of the row."""
    matrix = signature.args[0]
    result = signature.return_type
    pointer, left, align = _locate(builder, signature, args)
    raw = Vector(matrix.raw, matrix.lanes).llvm
    if on_gpu(builder) and matrix.itemsize == 2 and matrix.lanes == 8:
        return widen(context, builder, matrix, _load_in_words(builder, pointer, raw))
    if len(args) == 3 or on_gpu(builder):
        return widen(context, builder, matrix, builder.load(pointer, align=align))
    slot = cgutils.alloca_once(builder, result.llvm)
    with builder.if_else(builder.icmp_signed(">=", left, I64(matrix.lanes)), likely=True) as (whole, part):
        with whole:
            builder.store(widen(context, builder, matrix, builder.load(pointer, align=align)), slot)
        with part:
            values = load_part(context, builder, signature, args)
            fill = broadcast(builder, args[3], matrix.lanes)
            builder.store(builder.select(_first_lanes(builder, left, matrix.lanes), values, fill), slot)
    return builder.load(slot)


@intrinsic
def load(typing: Any, array: Any, row: Any, column: Any, fill: Any) -> Any:
    return Vector(array.dtype, array.lanes)(array, *INDICES, array.dtype), _emit_load


@intrinsic
def load_whole(typing: Any, array: Any, row: Any, column: Any) -> Any:
    return Vector(array.dtype, array.lanes)(array, *INDICES), _emit_load


@intrinsic
def load_at(typing: Any, array: Any, row: Any, columns: Any, first: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raw = Vector(array.raw, array.lanes).llvm(ir.Undefined)
        for lane in range(array.lanes):
            column = builder.load(address(builder, columns, args[2], I64(0), builder.add(args[3], I64(lane))))
            raw = builder.insert_element(
                raw, builder.load(address(builder, array, args[0], args[1], column)), I32(lane)
            )
        return widen(context, builder, array, raw)

    return Vector(array.dtype, array.lanes)(array, types.int64, columns, types.int64), emit


def as_stored(context: Any, builder: Any, matrix: Matrix, value: Any, kind: Any) -> Any:
    """A scalar or a vector of the Numba type `kind`, as one vector that the array can hold."""
    computed = Vector(matrix.dtype, min(matrix.lanes, LANES))
    return narrow(context, builder, matrix, coerce(context, builder, value, kind, computed))


def _store_within(builder: Any, vector: Any, pointer: Any, room: Any, count: Any) -> None:
    """The whole vector if there is room for it, and else its first `count` lanes."""
    lanes = vector.type.count
    with builder.if_else(builder.icmp_signed(">=", room, I64(lanes)), likely=True) as (whole, part):
        with whole:
            builder.store(vector, pointer, align=1)
        with part:
            name = f"llvm.masked.store.{suffix(vector.type)}.p0"
            call(builder, name, ir.VoidType(), vector, pointer, I32(1), _first_lanes(builder, count, lanes))


def storing(stops: bool, past_cache: bool = False) -> Callable[..., None]:
    """For the arguments (array, row, column, value), and perhaps the row `stop` up to which it may overwrite."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrix = signature.args[0]
        vector = as_stored(context, builder, matrix, args[3], signature.args[3])
        pointer, left, align = _locate(builder, signature, args)
        if not stops or on_gpu(builder):
            instruction = builder.store(
                vector, pointer, align=min(matrix.lanes * matrix.itemsize, 64) if past_cache else align
            )
            if past_cache:  # it needs no fence: the lock that a thread takes when it leaves its kernel drains it
                instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            return
        room = left
        if len(args) > 4:
            room = builder.sub(builder.mul(builder.sub(args[4], args[1]), builder.add(left, args[2])), args[2])
        _store_within(builder, vector, pointer, room, left)

    return emit


def _store(emit: Callable[..., None]) -> Any:
    def store(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
        return types.void(array, *INDICES, value), emit

    return intrinsic(store)


store = _store(storing(True))
store_whole = _store(storing(False))
stream = _store(storing(False, True))


@intrinsic
def store_over(typing: Any, array: Any, row: Any, column: Any, value: Any, stop: Any) -> Any:
    return types.void(array, *INDICES, value, types.int64), storing(True)


@intrinsic
def store_first(typing: Any, array: Any, row: Any, column: Any, value: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = as_stored(context, builder, array, args[3], value)
        _store_within(builder, vector, _locate(builder, signature, args)[0], args[4], args[4])

    return types.void(array, *INDICES, value, types.int64), emit


@intrinsic
def until_aligned(typing: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = builder.ptrtoint(address(builder, array, *args), I64)
        return builder.udiv(builder.and_(builder.neg(at), I64(63)), I64(array.itemsize))

    return types.int64(array, *INDICES), emit


def prefetch_bytes(builder: Any, pointer: Any, size: int) -> None:
    start = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    for offset in range(0, size, 64):
        call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(start, [I64(offset)]), *map(I32, (0, 3, 1)))


def _prefetcher(whole_vector: bool) -> Any:
    def prefetch(typing: Any, array: Any, row: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            if not (on_gpu(builder) or isinstance(array, Absent)):
                size = array.lanes * array.itemsize if whole_vector else 1
                prefetch_bytes(builder, address(builder, array, *args), size)

        return types.void(array, *INDICES), emit

    return intrinsic(prefetch)


prefetch = _prefetcher(False)
prefetch_vector = _prefetcher(True)


@intrinsic
def present(typing: Any, array: Any) -> Any:
    return types.boolean(array), lambda *_: ir.IntType(1)(not isinstance(array, Absent))


@intrinsic
def as_row(typing: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, rows, columns = (builder.extract_value(args[0], field) for field in range(3))
        return cgutils.make_anonymous_struct(builder, [start, I64(1), builder.mul(rows, columns)])

    return (array if array.ndim == 2 else Matrix(array.stored, 2, array.lanes))(array), emit


@intrinsic
def as_bits(typing: Any, array: Any) -> Any:
    bits = Matrix(f"uint{8 * array.itemsize}", array.ndim, array.lanes)
    return bits(array), lambda context, builder, signature, args: args[0]


@intrinsic
def type_of(typing: Any, array: Any) -> Any:
    return types.NumberClass(array.dtype)(array), lambda context, *_: context.get_dummy_value()
