"""What the operators' kernels are built from, and what compiles, caches and launches them.

A kernel is a plain Python function over the operations of `primitives`. It comes in two forms:

    kernel(i, ...)            one item. It runs on the CPU and on the GPU, and returns True if the item is bad.
    kernel(start, stop, ...)  a range of items, on the CPU alone. It returns the first bad item, or -1.

Its arguments are ints, floats, bools, contiguous arrays of one or two axes, None for an array that is absent,
`signature.scratch`, and named tuples of these. Only `compiler` imports Numba, and only when the cache lacks a kernel.
A kernel cannot use `:=`, which Numba fails to type.
"""

from typing import NamedTuple

CACHED = 16 << 20  # bytes; a CPU kernel leaves a result up to this size in the cache, and streams a larger one
HUGE = 1e20  # stands in for an infinity, as in Paddle's TolerableValue
LANES = 16
"""The numbers in a vector. In a kernel the name stands for the `lanes` of the launch."""
ON_GPU = False
"""True in a kernel that is compiled for a GPU."""


class Fault(Exception):
    """A kernel met input that it must not use. The engine works out what to tell the user."""

    def __init__(self, item: int) -> None:
        super().__init__(f"a kernel refused item {item}")
        self.item = item


class Sample(NamedTuple):
    """All that a list of negatives follows from."""

    classes: int
    size: int
    seed: int
    uniq: bool
