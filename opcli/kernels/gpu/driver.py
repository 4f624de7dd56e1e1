"""The few calls of the CUDA driver that opcli makes. Addresses, streams and events are plain ints."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from opcli.host.clock import phase
from opcli.host.forks import cached_property
from opcli.kernels.cache import building, cached
from opcli.kernels.gpu import toolkit
from opcli.kernels.gpu.products import Blas, Product
from opcli.kernels.signature import Kernel

Launch: TypeAlias = Callable[[int, int, int, int, Sequence[Any]], None]
"""Takes (blocks, the threads of a team, the teams of a block, the stream, the parameters)."""
OUT_OF_MEMORY = 2
NON_BLOCKING = 1
PORTABLE_AND_MAPPED = 3
MOST_PARAMETERS = 128
IDLE_SHARE = 8  # the pool gives back what it holds beyond this part of the card's memory


class Variant(NamedTuple):
    """One specialisation of a kernel."""

    types: tuple[Any, ...]
    lanes: int
    threads: int
    """The most threads in a block."""


class DriverError(RuntimeError):
    pass


class _Parameters(threading.local):
    """Room for a launch's parameters, eight bytes each, and the array of pointers to them that the driver takes."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * MOST_PARAMETERS)()
        start = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * MOST_PARAMETERS)(*range(start, start + 8 * MOST_PARAMETERS, 8))
        self.address = ctypes.addressof(self.pointers)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] == OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if result[0]:
        raise DriverError(getattr(result[0], "name", result[0]))
    return result[-1]


def ordinal_of(address: int) -> int:
    """The card that holds an address. Asking needs no context."""
    api = _api()
    kind = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(api.cuPointerGetAttribute(kind, address)))


@cache
def _api() -> Any:
    api = toolkit.driver_api()
    _checked(api.cuInit(0))
    return api


class Driver:
    """One card, in its primary context, which PyTorch and CuPy use too."""

    warp = 32
    block = 256
    most_threads = 1024
    is_real = True

    def __init__(self, ordinal: int) -> None:
        self.api = api = _api()
        self.ordinal = ordinal
        self._parameters = _Parameters()
        device = _checked(api.cuDeviceGet(ordinal))
        kinds = api.CUdevice_attribute

        def attribute(name: str) -> int:
            return int(_checked(api.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))

        self.name: str = _checked(api.cuDeviceGetName(128, device)).partition(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.most_blocks = 64 * attribute("MULTIPROCESSOR_COUNT")
        self.memory = int(_checked(api.cuDeviceTotalMem(device)))
        self._context = _checked(api.cuDevicePrimaryCtxRetain(device))
        self._pool = self._new_pool() if attribute("MEMORY_POOLS_SUPPORTED") else None

    def _new_pool(self) -> Any:
        """Not the default pool, whose limit other libraries set. The driver can take back what is idle in it."""
        api = self.api
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        limit = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self:
            pool = _checked(api.cuMemPoolCreate(properties))
            _checked(api.cuMemPoolSetAttribute(pool, limit, api.cuuint64_t(self.memory // IDLE_SHARE)))
        return pool

    def __enter__(self) -> None:
        _checked(self.api.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        self.api.cuCtxPopCurrent()

    def allocate(self, size: int, stream: int) -> int:
        """For the work that is queued on `stream` from now on."""
        if self._pool is None:
            return int(_checked(self.api.cuMemAlloc(size)))
        return int(_checked(self.api.cuMemAllocFromPoolAsync(size, self._pool, stream)))

    def free(self, address: int, stream: int) -> None:
        """Once the work on `stream` is done. A failure would be an earlier call's, which reports it."""
        if self._pool is None:
            self.api.cuMemFree(address)
        else:
            self.api.cuMemFreeAsync(address, stream)

    def allocate_pinned(self, size: int) -> int:
        return int(_checked(self.api.cuMemHostAlloc(size, PORTABLE_AND_MAPPED)))

    def free_pinned(self, address: int) -> None:
        _checked(self.api.cuMemFreeHost(address))

    def upload(self, to: int, source: int, size: int, stream: int) -> None:
        """Memory that is not pinned has been read when this returns."""
        _checked(self.api.cuMemcpyHtoDAsync(to, source, size, stream))

    def download(self, to: int, source: int, size: int, stream: int) -> None:
        _checked(self.api.cuMemcpyDtoHAsync(to, source, size, stream))

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        _checked(self.api.cuMemcpyDtoDAsync(to, source, size, stream))

    def clear(self, address: int, size: int, stream: int) -> None:
        _checked(self.api.cuMemsetD8Async(address, 0, size, stream))

    def new_stream(self) -> int:
        return int(_checked(self.api.cuStreamCreate(NON_BLOCKING)))

    def new_event(self) -> int:
        return int(_checked(self.api.cuEventCreate(0)))

    def record(self, event: int, stream: int) -> None:
        _checked(self.api.cuEventRecord(event, stream))

    def follow(self, stream: int, event: int) -> None:
        """What is queued on `stream` from now on waits for the event."""
        _checked(self.api.cuStreamWaitEvent(stream, event, 0))

    def wait_for_stream(self, stream: int) -> None:
        _checked(self.api.cuStreamSynchronize(stream))

    def wait_for_all(self) -> None:
        _checked(self.api.cuCtxSynchronize())

    def wait_for_event(self, event: int) -> None:
        _checked(self.api.cuEventSynchronize(event))

    def seconds(self, start: int, stop: int) -> float:
        return float(_checked(self.api.cuEventElapsedTime(start, stop))) / 1e3

    def ptx(self, kernel: Kernel, variant: Variant) -> bytes:
        def build() -> bytes:
            from opcli.kernels.compiler import gpu

            return gpu.ptx(kernel, *variant, self.capability)

        return cached(kernel, ("ptx", variant, self.capability, toolkit.versions()), build)

    def image(self, kernel: Kernel, variant: Variant) -> bytes:
        def build() -> bytes:
            return toolkit.link(self.ptx(kernel, variant), self.capability).image

        return cached(kernel, ("cubin", variant, self.capability, toolkit.versions()), build)

    def load(self, kernel: Kernel, variant: Variant, layout: str) -> Launch:
        """`layout` is the `struct` format of the parameters."""
        with phase("compile"), building:
            module = _checked(self.api.cuModuleLoadData(self.image(kernel, variant)))
            function = _checked(self.api.cuModuleGetFunction(module, b"opcli_" + kernel.__name__.encode()))
        pack = struct.Struct(layout).pack_into
        room = self._parameters
        launch = self.api.cuLaunchKernel

        def run(blocks: int, team: int, teams: int, stream: int, values: Sequence[Any]) -> None:
            pack(room.values, 0, *values)
            _checked(launch(function, blocks, 1, 1, team, teams, 1, 0, stream, room.address, 0))

        return run

    @cached_property
    def _blas(self) -> Blas:
        with phase("compile"):
            return Blas()

    def multiply(self, product: Product, stream: int) -> None:
        self._blas.multiply(product, stream)
