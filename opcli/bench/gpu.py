"""Timing on a GPU: CUDA events around the kernels, on tensors that are on the card and not in its cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opcli.bench.machine import Bandwidth, best_seconds, wall
from opcli.bench.rigs import Rig
from opcli.devices.gpu import open_gpu
from opcli.engine.in_memory import prepare
from opcli.engine.request import Request
from opcli.host.clock import Clock
from opcli.ops.case import Tensors

PROBE = 1 << 29  # bytes; ten times an H100's L2 cache
FLUSHES = 6  # enough that the host has queued the timed work before the card comes to it


class GpuRig(Rig):
    module = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self.gpu = gpu = open_gpu(Clock())
        self.name, self.simulated = gpu.name, gpu.simulated
        self._probe = [] if self.simulated else [gpu.cuda.device_array(PROBE, np.uint8) for _ in range(2)]

    def _copy(self, stream: Any) -> None:
        self._probe[0].copy_to_device(self._probe[1], stream=stream)

    def bandwidth(self, threads: int) -> Bandwidth:
        streams = self.gpu.launcher

        def timed() -> float:
            streams.seconds["transfer"] = 0.0
            self._copy(streams.lane.stream)
            with streams.timed("transfer"):
                self._copy(streams.lane.stream)
            streams.wait(streams.lane)
            return streams.seconds["transfer"]

        rate = 2 * PROBE / best_seconds(timed) / 1e9
        return Bandwidth(rate, rate, rate)

    def flush(self, stream: Any = None) -> None:
        """On the default stream, which is PyTorch's too, unless another is given."""
        for _ in range(0 if self.simulated else FLUSHES):
            self._copy(stream or self.gpu.cuda.default_stream())

    def timer(self, request: Request, tensors: Tensors) -> Callable[[], float]:
        gpu = open_gpu(Clock())
        gpu.before_kernels = lambda: self.flush(gpu.launcher.lane.stream)
        evaluate = prepare(request, {name: gpu.launch.upload(value) for name, value in tensors.items()}, gpu)

        def timed() -> float:
            gpu.launcher.seconds["kernel"] = 0.0
            spent = wall(evaluate)
            return spent if self.simulated else gpu.launcher.seconds["kernel"]

        return timed

    def transfer(self, request: Request, tensors: Tensors) -> float | None:
        gpu = open_gpu(Clock())
        prepare(request, tensors, gpu)()
        return gpu.seconds()["transfer"]
