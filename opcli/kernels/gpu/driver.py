"""The few calls of the CUDA driver and of cuBLAS that opcli makes. Addresses, streams and events are plain ints."""

import ctypes
import importlib.util
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opcli.errors import InputError
from opcli.host.clock import phase
from opcli.host.forks import cached_property
from opcli.kernels.cache import building, cached
from opcli.kernels.signature import Kernel

Launch: TypeAlias = Callable[[int, int, int, int, Sequence[Any]], None]
"""Takes (blocks, the threads of a team, the teams of a block, the stream, the parameters)."""
OUT_OF_MEMORY = 2
NON_BLOCKING = 1
PORTABLE_AND_MAPPED = 3
MOST_PARAMETERS = 128


class Variant(NamedTuple):
    """One specialisation of a kernel."""

    types: tuple[Any, ...]
    lanes: int
    threads: int
    """The most threads in a block."""


class Product(NamedTuple):
    """`c = op(a)·op(b) + beta·c` for row-major matrices at these addresses. `c` is [rows, columns]."""

    dtype: str
    a: int
    flip_a: bool
    b: int
    flip_b: bool
    c: int
    rows: int
    columns: int
    depth: int
    beta: float


class _ForeignStream(NamedTuple):
    """A stream as the CUDA stream protocol hands it to another library."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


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


def load_library() -> Any:
    if importlib.util.find_spec("numba_cuda") is None:
        raise DriverError("numba-cuda is not installed. Install opcli with the extra [gpu] or [gpu-cu12]")
    from cuda.bindings import driver

    return driver


class Driver:
    """One card, in its primary context, which PyTorch and CuPy use too."""

    warp = 32
    block = 256
    most_threads = 1024
    is_real = True

    def __init__(self, ordinal: int, api: Any) -> None:
        self.api = api
        self.ordinal = ordinal
        self._parameters = _Parameters()
        _checked(api.cuInit(0))
        device = _checked(api.cuDeviceGet(ordinal))
        kinds = api.CUdevice_attribute

        def attribute(name: str) -> int:
            return int(_checked(api.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), device)))

        self.name: str = _checked(api.cuDeviceGetName(128, device)).partition(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.most_blocks = 64 * attribute("MULTIPROCESSOR_COUNT")
        self.memory = int(_checked(api.cuDeviceTotalMem(device)))
        self._context = _checked(api.cuDevicePrimaryCtxRetain(device))
        self._blas = threading.local()

    def __enter__(self) -> None:
        _checked(self.api.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        self.api.cuCtxPopCurrent()

    def ordinal_of(self, address: int) -> int:
        kind = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(_checked(self.api.cuPointerGetAttribute(kind, address)))

    def allocate(self, size: int, pinned: bool) -> int:
        return int(
            _checked(self.api.cuMemHostAlloc(size, PORTABLE_AND_MAPPED) if pinned else self.api.cuMemAlloc(size))
        )

    def free(self, address: int, pinned: bool) -> None:
        _checked(self.api.cuMemFreeHost(address) if pinned else self.api.cuMemFree(address))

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

    def wait_for_event(self, event: int) -> None:
        _checked(self.api.cuEventSynchronize(event))

    def seconds(self, start: int, stop: int) -> float:
        return float(_checked(self.api.cuEventElapsedTime(start, stop))) / 1e3

    def ptx(self, kernel: Kernel, variant: Variant) -> bytes:
        def build() -> bytes:
            from opcli.kernels.compiler import gpu

            return gpu.ptx(kernel, *variant, self.capability)

        return cached(kernel, ("ptx", variant, self.capability), build)

    def image(self, kernel: Kernel, variant: Variant) -> bytes:
        def build() -> bytes:
            from opcli.kernels.compiler import gpu

            return gpu.cubin(self.ptx(kernel, variant), self.capability)

        return cached(kernel, ("cubin", variant, self.capability), build)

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
    def _cupy(self) -> Any:
        try:
            with phase("compile"):
                from cupy.cuda import Stream, cublas
        except ImportError as error:
            raise InputError(
                "matrix products on a GPU need CuPy: install opcli with the extra [gpu] or [gpu-cu12]"
            ) from error
        return Stream, cublas

    def multiply(self, product: Product, stream: int) -> None:
        """A handle of opcli's own is in the default mode, which uses no TF32."""
        streams, cublas = self._cupy
        dtype, a, flip_a, b, flip_b, c, rows, columns, depth, beta = product
        if not hasattr(self._blas, "handle"):
            self._blas.handle = cublas.create()
        gemm, real = (cublas.sgemm, ctypes.c_float) if dtype == "float32" else (cublas.dgemm, ctypes.c_double)
        alpha = real(1)
        scale = real(beta)
        # CuPy sets the handle to its own current stream before each product, so ours must be that one.
        with streams.from_external(_ForeignStream(stream)):
            # cuBLAS is column-major, so it computes cᵀ = op(b)ᵀ·op(a)ᵀ.
            gemm(
                *(self._blas.handle, int(flip_b), int(flip_a), columns, rows, depth, ctypes.addressof(alpha)),
                *(b, depth if flip_b else columns, a, rows if flip_a else depth, ctypes.addressof(scale), c, columns),
            )
