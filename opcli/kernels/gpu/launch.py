"""Launches kernels and copies, on one of two streams, and times them with events."""

import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import cuda

from opcli.host import Array, Shape
from opcli.host.clock import Clock
from opcli.kernels.gpu import BLOCK, SIMULATED, kernel

BLOCKS_PER_MULTIPROCESSOR = 32
SIMULATED_GRID = 3

if SIMULATED:
    sys.setswitchinterval(1e-4)  # its barriers poll while they hold the GIL
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="opcli")  # a GPU makes NaN silently
    warnings.filterwarnings("ignore", message="Simulator timings are bogus")
warnings.filterwarnings("ignore", message=".*Grid size .* will likely result in GPU under-utilization")

_compiled: set[tuple[Any, ...]] = set()


@kernel
def fill(flat: Array, value: Any) -> None:
    for at in range(cuda.grid(1), len(flat), cuda.gridsize(1)):
        flat[at] = value


def is_on_device(array: Any) -> bool:
    return getattr(array, "__cuda_ndarray__", False)


def flat(array: Any) -> Any:
    return array.reshape(array.size) if array.size else cuda.device_array(0, array.dtype)


def shaped(buffer: Any, shape: Shape) -> Any:
    """The start of a flat device array, in this shape."""
    size = math.prod(shape)
    return buffer[:size].reshape(shape) if size else cuda.device_array(shape, buffer.dtype)


def upload(array: Array) -> Any:
    """Copied flat, since Numba would take over the zero strides that NumPy gives to axes of size 1."""
    buffer = cuda.device_array(array.size, array.dtype)
    if array.size:
        buffer.copy_to_device(np.ascontiguousarray(array).reshape(-1))
    return shaped(buffer, array.shape)


def download(array: Any) -> Array:
    host = np.empty(tuple(array.shape), array.dtype)
    if array.size:
        flat(array).copy_to_host(host.reshape(-1))
        cuda.synchronize()  # an array that is bound to a stream copies without waiting
    return host


class Buffers:
    """Flat arrays by name, kept from block to block, since allocating one makes the GPU wait."""

    def __init__(self, allocate: Any) -> None:
        self._allocate, self._arrays = allocate, dict[tuple[str, Any], Any]()

    def get(self, name: str, size: int, dtype: Any) -> Any:
        key = name, np.dtype(dtype)
        if key not in self._arrays or len(self._arrays[key]) < size:
            grown = key in self._arrays and self._arrays.pop(key) is not None
            self._arrays[key] = self._allocate(max(size + grown * size // 4, 1), np.dtype(dtype))
        return self._arrays[key][: max(size, 1)]


class Lane:
    """A stream, with the buffers of the block that is in flight on it."""

    def __init__(self) -> None:
        self.stream = cuda.stream()
        self.pinned, self.memory = Buffers(cuda.pinned_array), Buffers(cuda.device_array)
        self.fault = cuda.device_array(1, np.int64)
        self.spans: list[tuple[str, Any, Any]] = []


class Streams:
    """What an operator's CUDA pass is given. All its calls go to the current lane, in order."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.lanes = clock, (Lane(), Lane())
        self.lane = self.lanes[0]
        self.seconds = {"kernel": 0.0, "transfer": 0.0}
        self._scratch = Buffers(cuda.device_array)  # shared, as one block's kernels wait for the other's
        multiprocessors = 0 if SIMULATED else cuda.get_current_device().MULTIPROCESSOR_COUNT
        self._most_blocks = multiprocessors * BLOCKS_PER_MULTIPROCESSOR or SIMULATED_GRID

    @property
    def fault(self) -> Any:
        return self.lane.fault

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start, stop = cuda.event(), cuda.event()
        start.record(self.lane.stream)
        yield
        stop.record(self.lane.stream)
        self.lane.spans.append((phase, start, stop))

    def wait(self, lane: Lane) -> None:
        lane.stream.synchronize()
        for phase, start, stop in lane.spans:
            self.seconds[phase] += max(start.elapsed_time(stop), 0) / 1e3
        lane.spans.clear()

    def run(self, kernel: Any, threads: int, *args: Any, block: int = BLOCK) -> None:
        """Launch enough blocks for `threads`, or as many as fill the card; the kernel strides over the rest."""
        if threads == 0:
            return
        key = kernel, *((arg.dtype, arg.ndim) if is_on_device(arg) else type(arg) for arg in args)
        if not SIMULATED and key not in _compiled:  # here, so that compiling does not fall between the events
            with self.clock.phase("compile"):
                kernel.compile(tuple(map(kernel.typeof_pyval, args)))
            _compiled.add(key)
        with self.timed("kernel"):
            kernel[min(-(-threads // block), self._most_blocks), block, self.lane.stream](*args)

    def fill(self, array: Any, value: int) -> Any:
        self.run(fill, array.size, flat(array), array.dtype.type(value))
        return array

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return cuda.device_array(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Any:
        return self.fill(self.empty(shape, dtype), 0)

    def nothing(self, dtype: Any, axes: int = 2) -> Any:
        """Stands in for an input that is absent."""
        return self.empty((0,) * axes, dtype)

    def scratch(self, name: str, shape: Shape, dtype: Any) -> Any:
        return shaped(self._scratch.get(name, math.prod(shape), dtype), shape)

    def keep(self, array: Array | None) -> Any:
        """A list of indices, or none, on the GPU for the whole job."""
        return upload(np.empty(0, np.int64) if array is None else array)

    def send(self, name: str, array: Array) -> Any:
        """A host array on the GPU, for the current block, through pinned memory and without waiting."""
        buffer = self.lane.memory.get(name, array.size, array.dtype)
        if array.size:
            pinned = self.lane.pinned.get(name, array.size, array.dtype)
            pinned.reshape(array.shape)[...] = array
            with self.timed("transfer"):
                buffer.copy_to_device(pinned, stream=self.lane.stream)
        return shaped(buffer, array.shape)

    def receive(self, name: str, array: Any) -> Array:
        """Pinned memory that will hold a device array once the lane has been waited for."""
        pinned = self.lane.pinned.get(name, array.size, array.dtype)[: array.size]
        if array.size:
            with self.timed("transfer"):
                flat(array).copy_to_host(pinned, stream=self.lane.stream)
        return pinned.reshape(tuple(array.shape))
