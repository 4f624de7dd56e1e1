"""What an operator's pass is given to run its kernels with, and the CPU's kind of it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from opcli.host import Array, Shape, buffers, threads
from opcli.kernels import LANES, Fault, native
from opcli.kernels.signature import Kernel

if TYPE_CHECKING:
    from opcli.kernels.tables import RowSums

LEAST_SHARED = 4 << 20  # bytes; below this, waking a thread costs more than it saves
LEAST_TASK = 1 << 20  # bytes
MOST_TASK = 64 << 20  # bytes; Ctrl-C waits for a task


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

        `team` and `lanes` are for a GPU: the threads that share an item, and the numbers in a vector. Threads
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

    def matmul(
        self, a: Any, b: Any, out: Any, *, flip_a: bool = False, flip_b: bool = False, add: bool = False
    ) -> None:
        """`out = a·b`, where `flip` transposes a factor and `add` adds to what is there."""
        raise NotImplementedError

    def row_sums(self, rows: int, width: int, dtype: Any) -> "RowSums":
        raise NotImplementedError

    def wait(self) -> None:
        """Wait until all that was launched is done."""


class Threads(Launcher):
    """A kernel's result must not depend on how its range is cut: the cuts follow the thread count."""

    module = "cpu"
    panel_bytes = 8 << 20
    empty = staticmethod(buffers.empty)
    zeros = staticmethod(buffers.zeros)

    def __init__(self, count: int | None) -> None:
        self._count = count

    @property
    def count(self) -> int:
        return self._count or threads.usable_cores()

    def vectors(self, count: int) -> int:
        return -(-count // LANES)

    def cuts(self, items: int, item_bytes: float) -> list[int]:
        """Ranges of `items`. They shrink, so that the threads end together."""
        if items * item_bytes < LEAST_SHARED:
            return [0, items]
        least, most = (max(int(size / max(item_bytes, 1)), 1) for size in (LEAST_TASK, MOST_TASK))
        count = self.count
        least = min(max(least, items // (64 * count)), most)
        cuts = [0]
        while (left := items - cuts[-1]) >= 2 * least:
            cuts.append(cuts[-1] + min(max(left // (2 * count), least), most))
        return [*cuts, items]

    def run(
        self,
        kernel: Kernel,
        items: int,
        item_bytes: float,
        *args: Any,
        team: int = 1,
        lanes: int = 1,
        apart: bool = False,
        scratch: Sequence[tuple[Shape, Any]] = (),
    ) -> None:
        """For each (shape, type) of `scratch` the kernel gets one more argument: an array of the thread's own."""
        if items * item_bytes >= LEAST_SHARED:
            return self.run_between(kernel, self.cuts(items, item_bytes), *args, scratch=scratch)
        for shape, dtype in scratch:
            args += (np.empty(shape, dtype),)
        if (fault := native.call(kernel, False, 0, items, args)) >= 0:
            raise Fault(fault)

    def run_between(
        self, kernel: Kernel, cuts: Sequence[int], *args: Any, scratch: Sequence[tuple[Shape, Any]] = ()
    ) -> None:
        """Run `kernel` between each two cuts."""
        faults: list[int] = []

        def worker(ranges: Iterator[tuple[int, int]]) -> None:
            mine = (*args, *(buffers.aligned(shape, dtype) for shape, dtype in scratch))
            for start, stop in ranges:
                if (fault := native.call(kernel, True, start, stop, mine)) >= 0:
                    faults.append(fault)

        threads.share(pairwise(cuts), worker, self.count)
        if faults:
            raise Fault(min(faults))

    def matmul(
        self, a: Array, b: Array, out: Array, *, flip_a: bool = False, flip_b: bool = False, add: bool = False
    ) -> None:
        from opcli.kernels import blas

        blas.matmul(a.T if flip_a else a, b.T if flip_b else b, out, add, self.count)

    def row_sums(self, rows: int, width: int, dtype: Any) -> "RowSums":
        from opcli.kernels.row_sums import OwnedRowSums

        return OwnedRowSums(self, rows, width, dtype)


HOST = Threads(1)
"""The launcher for the small steps that the host takes whatever the device."""
