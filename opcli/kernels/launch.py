"""What an operator's pass is given to run its kernels with, and the CPU's kind of it."""

import math
from typing import Any

import numpy as np

from opcli.host import Array, DType, Shape, buffers, threads
from opcli.kernels import LANES, Fault, crew, native
from opcli.kernels.primitives import Matrix, stream
from opcli.kernels.signature import DONE, NO_MEMORY, Kernel

MOST_CACHED = 64 << 20  # bytes of zeros; more are written past the cache


class Launcher:
    """Runs kernels in order, on arrays that are where it can use them."""

    module: str
    """The module of an operator's folder that holds its passes for this device."""
    panel_bytes: int
    """The best size for a product that kernels go on to read."""

    def run(
        self,
        kernel: Kernel,
        items: int,
        item_bytes: float,
        *args: Any,
        team: int = 1,
        lanes: int = 1,
        apart: bool = False,
    ) -> None:
        """Run `kernel` on each item, which moves about `item_bytes`. A bad item raises `Fault`, here or in `wait`.

        `lanes` is the numbers in a vector. `team` is for a GPU: the threads that share an item. Threads
        that work `apart` neither exchange values nor wait for each other, so their team may have any size.
        """
        raise NotImplementedError

    def team_for(self, steps: int, most: int = 32) -> int:
        """The power of two of threads, up to `most`, that share a row of so many vectors or entries."""
        return 1

    def lanes_for(self, *arrays: Any, peeled: bool = False) -> int:
        """The widest vectors that the rows of these arrays (or None) allow. If `peeled`, rows may have any width."""
        return 1

    def run_rows(self, kernel: Kernel, items: int, arrays: tuple[Any, ...], *args: Any, steps: int = 1) -> None:
        """`run`, where an item goes through a row of each of `arrays` in vectors, `steps` to a thread."""
        lanes = self.lanes_for(*arrays)
        first = arrays[0]
        team = self.team_for(first.shape[1] // (lanes * steps))
        self.run(kernel, items, 64 + len(arrays) * first.shape[1] * first.itemsize, *args, team=team, lanes=lanes)

    def vectors(self, count: int) -> int:
        """The vectors that cover so many entries, in a launch that gives no `lanes`."""
        return count

    def empty(self, shape: Shape, dtype: Any) -> Any:
        raise NotImplementedError

    def zeros(self, shape: Shape, dtype: Any) -> Any:
        raise NotImplementedError

    def put(self, array: Any) -> Any:
        """An array of the host or of this device, on this device. None stays None."""
        return array

    def write(self, to: Any, array: Any) -> None:
        """Copy an array of the host or of this device into one of this device."""
        to[...] = array

    def factor_type(self, a: DType, b: DType, computed: DType) -> DType:
        """The type in which `matmul` best takes factors of these types, for a result of the type `computed`."""
        return computed

    def matmul(
        self,
        a: Any,
        b: Any,
        out: Any,
        *,
        flip_a: bool = False,
        flip_b: bool = False,
        add: bool = False,
        scale: float = 1,
    ) -> None:
        """`out = a·b`, where `flip` transposes a factor and `add` adds to what is there.

        A `scale` on the product is for factors of 16 bits alone.
        """
        raise NotImplementedError

    def wait(self) -> None:
        """Wait until all that was launched is done."""


def clear(start: int, stop: int, data: Matrix) -> None:
    for at in range(start, stop):
        data[at] = 0


def clear_past_cache(i: int, lines: Matrix) -> None:
    stream(lines, i, 0, 0)


class Threads(Launcher):
    """A kernel's result must not depend on how its range is cut: the cuts follow the thread count."""

    module = "cpu"
    panel_bytes = 8 << 20
    empty = staticmethod(buffers.empty)

    def __init__(self, count: int | None) -> None:
        self._count = count

    @property
    def count(self) -> int:
        return self._count or threads.usable_cores()

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        """Threads clear recycled memory sooner than the system clears fresh pages."""
        if math.prod(shape) * np.dtype(dtype).itemsize < buffers.LEAST:
            return buffers.zeros(shape, dtype)
        array, is_fresh = buffers.recycled(shape, dtype)
        if is_fresh:
            return array
        data = array.reshape(-1).view(np.uint8)
        if len(data) > MOST_CACHED:
            lines = len(data) // 64
            self.run(clear_past_cache, lines, 64, data[: 64 * lines].view(np.int32).reshape(lines, LANES))
            data = data[64 * lines :]
        self.run(clear, len(data), 1, data)
        return array

    def vectors(self, count: int) -> int:
        return -(-count // LANES)

    def lanes_for(self, *arrays: Any, peeled: bool = False) -> int:
        return LANES

    def run(
        self,
        kernel: Kernel,
        items: int,
        item_bytes: float,
        *args: Any,
        team: int = 1,
        lanes: int = LANES,
        apart: bool = False,
    ) -> None:
        if items * item_bytes < crew.LEAST_JOB:
            fault = native.call(kernel, 0, items, args, lanes)
        else:
            fault = crew.share(kernel, items, item_bytes, args, lanes, self._count or threads.usable_cores())
        if fault != DONE:
            raise MemoryError("cannot allocate a kernel's scratch") if fault == NO_MEMORY else Fault(fault)

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        *,
        flip_a: bool = False,
        flip_b: bool = False,
        add: bool = False,
        scale: float = 1,
    ) -> None:
        from opcli.kernels import blas

        blas.matmul(a.T if flip_a else a, b.T if flip_b else b, out, add, self.count)


HOST = Threads(1)
"""The launcher for the small steps that the host takes whatever the device."""
