"""The GPU. Blocks take turns on two streams, so that one block's copies overlap the other's kernels."""

import importlib.util
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numba import config

from opcli.devices import Device
from opcli.errors import InputError
from opcli.host import Array
from opcli.host.clock import Clock
from opcli.kernels import Fault
from opcli.ops.job import Block, Job, Pass
from opcli.storage.arrays import ArraySink

NO_FAULT = 2**63 - 1
OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY

_uploaded: dict[int, Any] = {}
"""Tables by the id of their host array, for as long as that lives: a batch uploads its model once."""


def open_gpu(clock: Clock) -> "Gpu":
    problem = "there is no usable GPU"
    if not config.ENABLE_CUDASIM and importlib.util.find_spec("numba_cuda") is None:
        raise InputError(f"{problem}: numba-cuda is not installed. Install opcli with the extra [gpu] or [gpu-cu12]")
    try:
        return Gpu(clock)
    except Exception as error:  # each missing layer, from the driver to NVVM, has its own
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"{problem}: {reason}") from error


class Gpu(Device):
    module, lag, budget = "cuda", 1, 512 << 20

    def __init__(self, clock: Clock) -> None:
        from numba import cuda

        from opcli.kernels.gpu import SIMULATED, launch

        super().__init__(clock)
        self.cuda, self.launch, self.simulated = cuda, launch, SIMULATED
        name = "simulator" if SIMULATED else cuda.current_context().device.name
        self.name = f"gpu ({name.decode() if isinstance(name, bytes) else name})"
        self.launcher = launch.Streams(clock)
        self.before_kernels: Callable[[], None] = lambda: None
        """A benchmark empties the cache here."""
        self._computed: Any = None

    def adopt(self, tensors: Mapping[str, Any]) -> tuple[Mapping[str, Any], type[ArraySink]]:
        from opcli.devices.gpu_arrays import DeviceSink, DeviceSource, as_source

        adopted = {name: as_source(name, value) for name, value in tensors.items()}
        self.cuda.synchronize()  # whoever made them may still be writing
        return adopted, DeviceSink if any(isinstance(value, DeviceSource) for value in adopted.values()) else ArraySink

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                for lane in self.launcher.lanes:  # nothing may be in flight when its buffers go
                    self.launcher.wait(lane)
        except Exception as error:
            if getattr(error, "code", None) != OUT_OF_MEMORY:
                raise
            raise InputError(
                f"{self.name} is out of memory. It must hold the tables, their gradients and two blocks: "
                "lower --memory, or give --is-sparse if the operator has it"
            ) from error

    def kernels(self, job: Job) -> Pass[Any]:
        kernels = super().kernels(job)
        self._drain()
        return kernels

    def _drain(self) -> None:
        self.launcher.wait(self.launcher.lane)
        self.cuda.synchronize()

    def hold(self, table: Array) -> Any:
        if self.launch.is_on_device(table):
            return table
        if id(table) not in _uploaded:
            with self.launcher.timed("transfer"):
                _uploaded[id(table)] = self.launch.upload(table)
            weakref.finalize(table, _uploaded.pop, id(table)).atexit = False
        return _uploaded[id(table)]

    def start(self, kernels: Pass[Any], block: Block, outputs: Mapping[str, bool]) -> Callable[[], None]:
        gpu = self.launcher
        lane = gpu.lane = gpu.lanes[gpu.lane is gpu.lanes[0]]
        tensors, on_host = dict(block.tensors), [name for name in block.tensors if isinstance(block[name], np.ndarray)]
        for name in on_host:
            if name in outputs:
                buffer = lane.memory.get(name, block[name].size, block[name].dtype)
                tensors[name] = self.launch.shaped(buffer, block[name].shape)
            else:
                tensors[name] = gpu.send(name, block[name])
        if self._computed is not None:  # kernels carry sums from block to block
            self._computed.wait(lane.stream)
        self.before_kernels()
        gpu.fill(lane.fault, NO_FAULT)
        for name, zeroed in outputs.items():
            if zeroed:
                gpu.fill(tensors[name], 0)
        kernels(replace(block, tensors=tensors))
        self._computed = self.cuda.event()
        self._computed.record(lane.stream)
        fault = gpu.receive("fault", lane.fault)
        received = {name: gpu.receive(name, tensors[name]) for name in on_host if name in outputs}

        def wait() -> None:
            gpu.wait(lane)
            if fault[0] != NO_FAULT:
                raise Fault(int(fault[0]))
            for name, pinned in received.items():
                block[name][...] = pinned

        return wait

    def finish(self, kernels: Pass[Any]) -> dict[str, Any]:
        sums = kernels.finish()
        self._drain()
        return sums

    def fetch(self, array: Any) -> Array:
        if not self.launch.is_on_device(array):
            return array
        with self.launcher.timed("transfer"):
            return self.launch.download(array)

    def seconds(self) -> dict[str, float]:
        return self.launcher.seconds | ({"kernel": self.clock.seconds["kernel"]} if self.simulated else {})
