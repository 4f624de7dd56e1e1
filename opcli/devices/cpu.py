"""The CPU: kernels work on the engine's own arrays, on the thread pool."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opcli.devices import Device
from opcli.host.clock import Clock
from opcli.kernels.launch import Threads
from opcli.ops.job import Block, Pass


class Cpu(Device):
    name = module = "cpu"

    def __init__(self, threads: int, clock: Clock) -> None:
        super().__init__(clock)
        self.launcher = Threads(threads, clock)

    def start(self, kernels: Pass[Any], block: Block, outputs: Mapping[str, bool]) -> Callable[[], None]:
        def run() -> None:
            with np.errstate(all="ignore"):
                kernels(block)

        return run

    def finish(self, kernels: Pass[Any]) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            return kernels.finish()
