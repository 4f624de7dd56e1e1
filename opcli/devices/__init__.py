"""Where kernels run. A device takes blocks from the engine and gives them back with their outputs filled."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.host.clock import Clock
from opcli.ops.job import Block, Job, Pass
from opcli.storage.arrays import ArraySink

DEVICES = ("cpu", "gpu")


class Device:
    name: str
    module: str
    """The module of an operator's folder that holds its kernels for this device."""
    lag = 0
    """How many blocks may be started before the oldest is waited for."""
    budget = 0
    """For the blocks of arrays in host memory, if they have to be copied."""
    launcher: Any

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def kernels(self, job: Job) -> Pass[Any]:
        if not job.operator.has_module(self.module):
            raise InputError(f"{job.operator.name} has no kernels for {self.name}. Run it with --device cpu")
        with self.clock.phase("compile"):
            module = job.operator.module(self.module)
        return (module.Gradient if job.grad else module.Forward)(job, self.launcher)

    def adopt(self, tensors: Mapping[str, Any]) -> tuple[Mapping[str, Any], type[ArraySink]]:
        """A caller's arrays as the engine can read them, and the sink that leaves results where they are."""
        for name, value in tensors.items():
            if not isinstance(value, np.ndarray) and hasattr(value, "__cuda_array_interface__"):
                raise InputError(f'{name} is on a GPU. Give device="gpu", or copy it to the host')
        return tensors, ArraySink

    def guard(self) -> AbstractContextManager[None]:
        """Surrounds a run."""
        return nullcontext()

    def hold(self, table: Array) -> Any:
        """A table, where the kernels can use it."""
        return table

    def start(self, kernels: Pass[Any], block: Block, outputs: Mapping[str, bool]) -> Callable[[], None]:
        """Begin a block, whose `outputs` say if they start as zeros. The result waits for them, or raises `Fault`."""
        raise NotImplementedError

    def finish(self, kernels: Pass[Any]) -> dict[str, Any]:
        raise NotImplementedError

    def fetch(self, array: Any) -> Array:
        """An array of this device or of the host, on the host."""
        return array

    def seconds(self) -> dict[str, float]:
        """Times that the device measures itself, in place of the host's."""
        return {}


def open_device(name: str, threads: int, clock: Clock) -> Device:
    if name not in DEVICES:
        raise InputError(f"there is no device {name!r}. The devices are {' and '.join(DEVICES)}")
    with clock.phase("compile"):
        if name == "cpu":
            from opcli.devices.cpu import Cpu

            return Cpu(threads, clock)
        from opcli.devices.gpu import open_gpu

        return open_gpu(clock)
