"""Timing on a GPU: the host's clock around a whole call, on tensors that are on the card and not in its cache."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np

from opcli.bench.machine import Bandwidth, best_seconds, wall
from opcli.bench.rigs import Rig
from opcli.engine import call
from opcli.engine.request import Request
from opcli.kernels.gpu.card import open_card
from opcli.kernels.gpu.launch import launcher_on
from opcli.ops.case import Tensors

PROBE = 1 << 30  # bytes
FLUSH = 1 << 27  # bytes; an H100's L2 cache has 50 MB


class GpuRig(Rig):
    module = "cuda"
    line = 32

    def __init__(self) -> None:
        self.card = card = open_card()
        self.name = card.name
        self.driver = card.driver
        self.simulated = not card.driver.is_real
        self.scale = 4 if card.driver.memory > 32 << 30 else 1  # a large card is idle on less
        with self.driver:
            self.gpu = launcher_on(card, card.kernels)
            self._probe = [self.gpu.zeros((1 if self.simulated else PROBE,), np.uint8) for _ in range(2)]

    def _copy(self, size: int) -> float:
        """Copy so many bytes, and return the seconds that it took on the card."""
        with self.driver:
            self.gpu.spans = []
            self.gpu.write(self._probe[0][:size], self._probe[1][:size])
            return self._spent()

    def _spent(self) -> float:
        spans = self.gpu.spans or []
        self.gpu.spans = None
        self.gpu.wait()
        seconds = sum(self.driver.seconds(*span) for span in spans)
        self.card.events += [event for span in spans for event in span]
        return seconds

    def bandwidth(self, threads: int) -> Bandwidth:
        rate = 2 * PROBE / best_seconds(partial(self._copy, PROBE)) / 1e9
        return Bandwidth(rate, rate, rate)

    def place(self, tensors: Tensors) -> Tensors:
        with self.driver:
            return {name: self.gpu.put(value) for name, value in tensors.items()}

    def time(self, call: Callable[[], object]) -> float:
        self._copy(FLUSH)
        return wall(call)

    def kernel_seconds(self, call: Callable[[], object]) -> float | None:
        def once() -> float:
            with self.driver:
                for _ in range(4):  # the card stays busy while the host queues, so no span holds a wait for the host
                    self.gpu.write(*self._probe)
                self.gpu.spans = []
                call()
                return self._spent()

        return statistics.median(once() for _ in range(5))

    def transfer(self, request: Request, tensors: Tensors) -> float | None:
        return best_seconds(partial(wall, partial(call.run, request, tensors)), 2)
