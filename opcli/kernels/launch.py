"""Runs a serial kernel over ranges, on the thread pool."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from opcli.host import Shape, buffers, threads
from opcli.host.clock import Clock
from opcli.kernels import Fault

LEAST_TASK = 256 << 10  # bytes; below this, waking a thread costs more than it saves
MOST_TASK = 64 << 20  # bytes; Ctrl-C waits for a task


@dataclass(frozen=True)
class Scratch:
    """A kernel argument that becomes an array of zeros, one for each thread."""

    shape: Shape
    dtype: Any


class Threads:
    """A kernel's result must not depend on how its range is cut: the cuts follow the thread count."""

    def __init__(self, count: int, clock: Clock) -> None:
        self.count, self.clock = count, clock

    def cuts(self, items: int, item_bytes: float) -> list[int]:
        """Ranges of `items`, each of which moves about `item_bytes`. They shrink, so that the threads end together."""
        least, most = (max(int(size / max(item_bytes, 1)), 1) for size in (LEAST_TASK, MOST_TASK))
        least, cuts = min(max(least, items // (64 * self.count)), most), [0]
        while (left := items - cuts[-1]) >= 2 * least:
            cuts.append(cuts[-1] + min(max(left // (2 * self.count), least), most))
        return [*cuts, items]

    def run(self, kernel: Callable[..., int | None], items: int, item_bytes: float, *args: Any) -> None:
        self.run_between(kernel, self.cuts(items, item_bytes), *args)

    def run_between(self, kernel: Callable[..., int | None], cuts: Sequence[int], *args: Any) -> None:
        """Call `kernel(start, stop, *args)` between each two cuts. Raises `Fault` for the first bad item."""
        faults: list[int] = []

        def private() -> list[Any]:
            return [buffers.zeros(arg.shape, arg.dtype) if isinstance(arg, Scratch) else arg for arg in args]

        def worker(ranges: Iterator[tuple[int, int]]) -> None:
            mine = own if threading.get_ident() == caller else private()
            for start, stop in ranges:
                fault = kernel(start, stop, *mine)
                if fault is not None and fault >= 0:
                    faults.append(fault)

        caller, own = threading.get_ident(), private()
        with self.clock.phase("compile"):
            kernel(0, 0, *own)
        threads.share(pairwise(cuts), worker, self.count)
        if faults:
            raise Fault(min(faults))
