"""Sets of sizes that cover the ways in which a kernel's path depends on them, in few cases."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from opcli.ops.case import BEYOND_16_BITS, Rng, Sizes, size

Axes = Mapping[str, range]
USUAL = 5, 3, 7, 6
MAIN = 16, 33, 64, 131, 256
"""Aligned, and just past a warp or a tile. Every variant gets these."""
FINE = 2, 4, 8, 12, 17, 24, 32, 67, 96, 128, 259, 512, 515, 1024, 1031, 2048, 2051, 4096, 4099
"""The sizes around the other usual limits, which the variants share out."""
PAIRS = (1031, 259), (320, 1088)
"""Long and wide: both odd, and both aligned."""
MOST_ENTRIES = 17_500  # the product of two sizes in a case that is not large


def _all(axes: Axes, size: int) -> Sizes:
    return {axis: max(size, allowed[0]) for axis, allowed in axes.items()}


def usual(axes: Axes) -> Sizes:
    """Small, and all different."""
    return {axis: max(size, axes[axis][0]) for axis, size in zip(axes, USUAL, strict=False)}


def aligned(axes: Axes) -> Sizes:
    return {**_all(axes, 32), next(iter(axes)): 8}


def middling(axes: Axes) -> Sizes:
    return {**usual(axes), **dict(zip(axes, (67, 40), strict=False))}


def ones(axes: Axes) -> Iterator[Sizes]:
    """Each axis at its least."""
    return ({**middling(axes), axis: allowed[0]} for axis, allowed in axes.items())


def packed(axes: Axes, values: Sequence[int]) -> Iterator[Sizes]:
    """Each axis at each of these values. A case takes the largest that is left, and the smallest for other axes."""
    left = [(value, axis) for value in sorted(values) for axis in axes if value in axes[axis]]
    room = MOST_ENTRIES * 4 ** max(len(axes) - 2, 0)
    while left:
        value, axis = left.pop()
        taken = {axis: value}
        for value, axis in list(left):
            fits = math.prod({**_all(axes, 3), **taken, axis: value}.values()) <= room
            if axis not in taken and fits:
                taken[axis] = value
                left.remove((value, axis))
        yield {**_all(axes, 3), **taken}


def beyond_16_bits(axes: Axes) -> Iterator[Sizes]:
    for axis, allowed in axes.items():
        if BEYOND_16_BITS + 1 in allowed:
            yield {**_all(axes, 2), axis: BEYOND_16_BITS + 1}


def long_and_wide(axes: Axes) -> Iterator[Sizes]:
    """Each pair of the first three axes. An operator lists the one that matters least last."""
    for first, second in combinations(list(axes)[:3], 2):
        for pair in PAIRS:
            yield {**_all(axes, 2), first: pair[0], second: pair[1]}


def at_random(axes: Axes, rng: Rng) -> Sizes:
    sizes = dict.fromkeys(axes, 1)
    for axis in rng.permutation(list(axes)).tolist():
        most = min(4 * MOST_ENTRIES // math.prod(sizes.values()), axes[axis][-1], 3000)
        sizes[axis] = size(rng, max(most, axes[axis][0]), axes[axis][0])
    return sizes
