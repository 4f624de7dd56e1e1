"""Matrix products by NumPy's BLAS, in tiles that opcli's own threads share.

The tiles follow from the shapes alone, and the library runs each on one thread. So the bits do not depend on the
thread count.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise, product

import numpy as np
from threadpoolctl import ThreadpoolController

from opcli.host import Array, threads
from opcli.host.forks import ProcessSetting

LEAST_WORK, MOST_WORK = 1 << 23, 1 << 29  # multiplications in a tile
LEAST_TILES = 4
LEAST_SIDE = 32

_controller = cache(lambda: ThreadpoolController().select(user_api="blas"))


def _limit_threads() -> Callable[[], object]:
    return _controller().limit(limits=1).restore_original_limits


_single_threaded = ProcessSetting(_limit_threads)


def _tiles(rows: int, columns: int, depth: int) -> list[tuple[slice, ...]]:
    """Halve the longer side while a tile is large. The library packs both factors for each, so square is best."""
    sizes = (rows, columns)
    parts = [1, 1]
    while True:
        sides = [size // count for size, count in zip(sizes, parts, strict=True)]
        work = sides[0] * sides[1] * depth
        too_few = parts[0] * parts[1] < LEAST_TILES or min(sides) >= 512 or max(sides) >= 2048
        if max(sides) < 2 * LEAST_SIDE or not (work > MOST_WORK or (too_few and work >= 2 * LEAST_WORK)):
            break
        parts[sides[1] > sides[0]] *= 2
    cuts = (
        [*(size * k // count // 16 * 16 for k in range(count)), size] for size, count in zip(sizes, parts, strict=True)
    )
    return list(product(*([slice(*pair) for pair in pairwise(each)] for each in cuts)))


def matmul(a: Array, b: Array, out: Array, add: bool, thread_count: int) -> None:
    def multiply(tile: tuple[slice, ...]) -> None:
        with np.errstate(all="ignore"):
            if add:
                out[tile] += a[tile[0]] @ b[:, tile[1]]
            else:
                np.matmul(a[tile[0]], b[:, tile[1]], out=out[tile])

    with _single_threaded:
        threads.each(_tiles(len(a), b.shape[1], len(b)), multiply, thread_count)
