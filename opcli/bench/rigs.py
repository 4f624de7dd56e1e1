"""How opcli itself is run and timed, on each device."""

from collections.abc import Callable

from opcli.bench.machine import Bandwidth, cpu_bandwidth, wall
from opcli.devices import open_device
from opcli.engine.in_memory import prepare
from opcli.engine.request import Request
from opcli.host.clock import Clock
from opcli.ops.case import Tensors


class Rig:
    """The CPU. What is timed is a whole `opcli.run()`, with its checks and its allocation."""

    name, module, simulated = "cpu", "cpu", False

    def __init__(self) -> None:
        self.compiling = 0.0
        """Seconds so far."""

    def bandwidth(self, threads: int) -> Bandwidth:
        return cpu_bandwidth(threads)

    def run(self, request: Request, tensors: Tensors) -> Tensors:
        device = open_device(request.device, request.thread_count, Clock())
        results = prepare(request, tensors, device)()
        self.compiling += device.clock.seconds["compile"]
        return results

    def timer(self, request: Request, tensors: Tensors) -> Callable[[], float]:
        return lambda: wall(lambda: prepare(request, tensors)())

    def transfer(self, request: Request, tensors: Tensors) -> float | None:
        """Seconds to bring the inputs to the device and the outputs back."""
        return None

    def flush(self) -> None:
        """Before each timed run, of opcli and of a peer."""


def open_rig(device: str) -> Rig:
    if device == "cpu":
        return Rig()
    from opcli.bench.gpu import GpuRig

    return GpuRig()
