"""The primitives that copy between plain addresses. `kernels/primitives.py` says what each does."""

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


@intrinsic
def transpose(typing: Any, to: Any, to_step: Any, sources: Any, offset: Any, like: Any) -> Any:
    pointer = Vector(like.raw, LANES).llvm.as_pointer()
    half = LANES // 2
    low = [lane for at in range(half) for lane in (at, at + LANES)]
    high = [lane + half for lane in low]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        starts = (builder.load(address(builder, sources, args[2], I64(0), I64(k))) for k in range(LANES))
        vectors = [builder.load(builder.inttoptr(builder.add(start, args[3]), pointer), align=1) for start in starts]
        for _ in range(half.bit_length()):  # each riffle moves one bit of an entry's row into its column
            vectors = [
                shuffle(builder, vectors[k], vectors[k + half], lanes) for k in range(half) for lanes in (low, high)
            ]
        for k, vector in enumerate(vectors):
            builder.store(
                vector, builder.inttoptr(builder.add(args[0], builder.mul(args[1], I64(k))), pointer), align=1
            )

    return types.void(types.int64, types.int64, sources, types.int64, like), emit
