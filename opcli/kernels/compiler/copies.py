"""The primitives that copy between plain addresses. `kernels/primitives.py` says what each does."""

from collections.abc import Iterable
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from opcli.kernels import LANES
from opcli.kernels.compiler.matrix import address
from opcli.kernels.compiler.vector import I64, Vector, shuffle


@intrinsic
def copy_strided(typing: Any, to: Any, to_step: Any, source: Any, source_step: Any, size: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def loop(run: Any) -> None:
            with cgutils.for_range(builder, args[5]) as each:
                ends = (builder.add(args[at], builder.mul(each.index, args[at + 1])) for at in (0, 2))
                cgutils.raw_memcpy(builder, *(builder.inttoptr(end, cgutils.voidptr_t) for end in ends), run, 1)
            builder.branch(done)

        done = builder.append_basic_block()
        other = builder.append_basic_block()
        switch = builder.switch(args[4], other)
        for known in (1, 2, 4, 8, 16, 32):  # each becomes one move, where any other size is a call
            switch.add_case(I64(known), block := builder.append_basic_block())
            builder.position_at_end(block)
            loop(I64(known))
        builder.position_at_end(other)
        loop(args[4])
        builder.position_at_end(done)

    return types.void(*[types.int64] * 6), emit


def _transpose(builder: Any, raw: Any, sources: Iterable[Any], targets: Iterable[Any]) -> None:
    """From LANES vectors to as many others. Both are given as pointers."""
    pointer = Vector(raw, LANES).llvm.as_pointer()
    half = LANES // 2
    low = [lane for at in range(half) for lane in (at, at + LANES)]
    high = [lane + half for lane in low]
    vectors = [builder.load(builder.bitcast(source, pointer), align=1) for source in sources]
    for _ in range(half.bit_length()):  # each riffle moves one bit of an entry's row into its column
        vectors = [shuffle(builder, vectors[k], vectors[k + half], lanes) for k in range(half) for lanes in (low, high)]
    for vector, target in zip(vectors, targets, strict=True):
        builder.store(vector, builder.bitcast(target, pointer), align=1)


@intrinsic
def transpose(typing: Any, to: Any, to_step: Any, sources: Any, offset: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        starts = (builder.load(address(builder, sources, args[2], I64(0), I64(k))) for k in range(LANES))
        reads = (builder.add(start, args[3]) for start in starts)
        writes = (builder.add(args[0], builder.mul(args[1], I64(k))) for k in range(LANES))
        _transpose(
            builder, like.raw, *([builder.inttoptr(at, cgutils.voidptr_t) for at in side] for side in (reads, writes))
        )

    return types.void(types.int64, types.int64, sources, types.int64, like), emit


@intrinsic
def turn_square(typing: Any, source: Any, row: Any, column: Any, to: Any, to_row: Any, to_column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def rows(matrix: Any, value: Any, first: Any, column: Any) -> list[Any]:
            return [address(builder, matrix, value, builder.add(first, I64(k)), column) for k in range(LANES)]

        _transpose(builder, source.raw, rows(source, *args[:3]), rows(to, *args[3:]))

    return types.void(source, types.int64, types.int64, to, types.int64, types.int64), emit
