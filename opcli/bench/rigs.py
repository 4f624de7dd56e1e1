"""How a call is timed on each device. opcli and its peers are timed alike: whole calls, with their allocations."""

from collections.abc import Callable

from opcli.bench.machine import Bandwidth, cpu_bandwidth, wall
from opcli.engine.batch.report import CACHE_LINE
from opcli.engine.request import Request
from opcli.ops.case import Tensors


class Rig:
    """The CPU."""

    name = "cpu"
    module = "cpu"
    simulated = False
    line = CACHE_LINE
    """The least bytes that memory moves."""
    scale = 1
    """The large workloads have this many times their rows."""

    def bandwidth(self, threads: int) -> Bandwidth:
        return cpu_bandwidth(threads)

    def place(self, tensors: Tensors) -> Tensors:
        """Where the device's own tensors lie."""
        return tensors

    def time(self, call: Callable[[], object]) -> float:
        """`call` returns once its results are complete."""
        return wall(call)

    def kernel_seconds(self, call: Callable[[], object]) -> float | None:
        """The part of a call of opcli that its kernels take."""
        return None

    def transfer(self, request: Request, tensors: Tensors) -> float | None:
        """Seconds for a call on the host's arrays, with the copies to the device and back."""
        return None
