"""Matrix products by NumPy's BLAS, in tiles that opcli's own threads share.

The tiles follow from the shapes alone, and the library runs each on one thread. So the bits do not depend on the
thread count.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise, product

import numpy as np
from threadpoolctl import ThreadpoolController

from opcli.host import Array, buffers, threads
from opcli.host.forks import ProcessSetting

LEAST_WORK, MOST_WORK = 1 << 23, 1 << 29  # multiplications in a tile
LEAST_TILES = 4
LEAST_SIDE = 32
DEEP = 8  # times its longer side, from which the depth of a tile is cut

_controller = cache(lambda: ThreadpoolController().select(user_api="blas"))


def _limit_threads() -> Callable[[], object]:
    """`ThreadpoolController.limit` does the same, in the time of a small product."""
    counts = [(library, library.num_threads) for library in _controller().lib_controllers]
    for library, _ in counts:
        library.set_num_threads(1)
    return lambda: [library.set_num_threads(count) for library, count in counts]


_single_threaded = ProcessSetting(_limit_threads)


@lru_cache(16)
def _tiles(rows: int, columns: int, depth: int) -> tuple[list[tuple[slice, slice]], list[slice]]:
    """The tiles of the result, and the ranges of the depth whose products are added up.

    The longest side is halved while a tile is large. The library packs both factors for each, so square is best.
    """
    sizes = rows, columns, depth
    parts = [1, 1, 1]
    while True:
        height, width, deep = sides = [size // count for size, count in zip(sizes, parts, strict=True)]
        work = math.prod(sides)
        too_few = math.prod(parts) < LEAST_TILES or min(height, width) >= 512 or max(height, width) >= 2048
        if not (work > MOST_WORK or (too_few and work >= 2 * LEAST_WORK)):
            break
        # Each range of the depth has a result of its own, and together they stay well under the factors in size.
        if deep >= DEEP * max(height, width) and deep * (rows + columns) >= DEEP * rows * columns:
            parts[2] *= 2
        elif max(height, width) >= 2 * LEAST_SIDE:
            parts[1 if width > height else 0] *= 2
        else:
            break
    down, across, inwards = (
        [slice(*pair) for pair in pairwise([*(size * k // count // 16 * 16 for k in range(count)), size])]
        for size, count in zip(sizes, parts, strict=True)
    )
    return list(product(down, across)), inwards


def matmul(a: Array, b: Array, out: Array, add: bool, thread_count: int) -> None:
    tiles, ranges = _tiles(len(a), b.shape[1], len(b))
    terms = buffers.empty((len(ranges), *out.shape), out.dtype) if len(ranges) > 1 else out[None]

    def multiply(task: tuple[tuple[slice, slice], int]) -> None:
        (down, across), number = task
        factors = a[down, ranges[number]], b[ranges[number], across]
        with np.errstate(all="ignore"):
            if add and len(ranges) == 1:
                out[down, across] += np.matmul(*factors)
            else:
                np.matmul(*factors, out=terms[number, down, across])

    with _single_threaded:
        threads.each(product(tiles, range(len(ranges))), multiply, thread_count)
    if len(ranges) > 1:
        with np.errstate(all="ignore"):
            out[...] = out + terms.sum(0) if add else terms.sum(0)
