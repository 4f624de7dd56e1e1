"""A stand-in for `cuda.bindings.driver`. Each stream is a queue, whose work is done as late or as early as it may."""

import ctypes
import hashlib
import mmap
import os
import subprocess
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from opcli.kernels.gpu import card, driver
from opcli.kernels.gpu.simulator import multiply_on_host
from ptx.translate import Translation

HERE = Path(__file__).parent
ARENA = 1 << 30
FREE, UNWRITTEN, WRITTEN = range(3)
ORDERS = "at once", "on demand", "uploads first"
"""When queued work is done: as it is queued; only as far as a wait needs; or so, with the first stream far ahead."""
ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 1}


class DeviceError(AssertionError):
    """A kernel or a copy did what a card might not survive."""


class Machine(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("memory", "size", "states", "histories", "sector_times", "backwards")),
        ("allows_races", ctypes.c_uint64),
        *((name, ctypes.c_uint64) for name in ("watched", "watched_size", "sectors", "loaded", "loaded_wide")),
        ("error", ctypes.c_char * 256),
    )


@cache
def _library(source, optimisation):
    digest = hashlib.sha256(source.encode() + (HERE / "thread.h").read_bytes()).hexdigest()[:24]
    path = HERE / "__pycache__" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        command = ["cc", optimisation, "-w", "-shared", "-fPIC", "-ffp-contract=off", f"-I{HERE}", "-xc", "-", "-lm"]
        subprocess.run([*command, "-o", unfinished := f"{path}.{os.getpid()}"], input=source, text=True, check=True)
        os.replace(unfinished, path)
    return ctypes.CDLL(str(path))


@cache
def _kernel(ptx):
    made = Translation(ptx)
    return SimpleNamespace(
        code=_library(made.source, "-O0").kernel, registers=len(made.registers), parameters=made.parameters
    )


def _pages(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)), np.uint8)


class Runner:
    """Its methods return (0, result), as the driver's do."""

    CUdevice_attribute = SimpleNamespace(**{f"CU_DEVICE_ATTRIBUTE_{name}": name for name in ATTRIBUTES})
    CUpointer_attribute = SimpleNamespace(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=0)

    def __init__(self, order=ORDERS[1], backwards=False, edit=lambda ptx: ptx):
        """`edit` changes each kernel's PTX, to plant a fault."""
        self.order, self.edit, self.counts = order, edit, Counter()
        self.pages = self.memory, self.states, _, _ = [_pages(size) for size in (ARENA, ARENA, 24 * ARENA, ARENA // 8)]
        self.start, *records = (each.ctypes.data for each in self.pages)
        self.machine = Machine(self.start, ARENA, *records, backwards)
        self.used, self.contexts, self.pinned = 256, 0, {}
        self.queues, self.queued, self.done, self.events = [deque()], Counter(), Counter(), []

    def _states(self, address, size):
        return self.states[address - self.start :][:size]

    def _queue(self, stream, work):
        assert self.contexts > 0, "no context is current"
        self.queues[stream].append(work)
        self.queued[stream] += 1
        if self.order == "at once" or (self.order == "uploads first" and stream == 1):
            self._reach(stream, self.queued[stream])
        return (0,)

    def _reach(self, stream, count):
        while self.done[stream] < count:
            self.done[stream] += 1
            self.queues[stream].popleft()()

    def _require(self, address, size, least):
        if not self.start <= address <= self.start + ARENA - size or self._states(address, size).min() < least:
            raise DeviceError("a copy or a product uses memory that is unwritten or out of bounds")

    def renew(self, allocation, size):
        """Memory from opcli's pool has only the size that was asked for, and holds nothing."""

        def forget(address=allocation.address, room=allocation.size):
            self._states(address, room)[:] = FREE
            self._states(address, size)[:] = UNWRITTEN

        if allocation.stream != card.PINNED:
            self._queue(allocation.stream, forget)

    def multiply(self, product, stream):
        def work():
            size = np.dtype(product.dtype).itemsize
            self._require(product.a, product.rows * product.depth * size, WRITTEN)
            self._require(product.b, product.columns * product.depth * size, WRITTEN)
            self._require(product.c, product.rows * product.columns * size, WRITTEN if product.beta else UNWRITTEN)
            multiply_on_host(product)
            self._states(product.c, product.rows * product.columns * size)[:] = WRITTEN

        self.counts["products"] += 1
        self._queue(stream, work)

    def _nothing(self, *args):
        return 0, 0

    cuInit = cuDeviceGet = cuDevicePrimaryCtxRetain = cuPointerGetAttribute = _nothing

    def cuDeviceGetAttribute(self, name, device):
        return 0, ATTRIBUTES[name]

    def cuDeviceGetName(self, size, device):
        return 0, b"PTX runner\0"

    def cuDeviceTotalMem(self, device):
        return 0, 8 * ARENA

    def cuCtxPushCurrent(self, context):
        self.contexts += 1
        return (0,)

    def cuCtxPopCurrent(self):
        self.contexts -= 1

    def cuMemAlloc(self, size):
        if self.used + size > ARENA:
            return (driver.OUT_OF_MEMORY,)
        self.counts["allocations"] += 1
        address, self.used = self.start + self.used, self.used + size + -size % 256 + 256
        return 0, address

    def cuMemHostAlloc(self, size, flags):
        self.counts["allocations"] += 1
        room = np.full(size, 0x7F, np.uint8)
        self.pinned[room.ctypes.data] = room
        return 0, room.ctypes.data

    def cuMemFree(self, address):
        for stream in range(len(self.queues)):
            self._reach(stream, self.queued[stream])
        return (0,)

    cuMemFreeHost = cuMemFree

    def _write(self, to, source, size):
        self._require(to, size, UNWRITTEN)
        ctypes.memmove(to, source, size)
        self._states(to, size)[:] = WRITTEN

    def _download(self, to, source, size):
        """Unwritten bytes arrive as NaN. A refused block has them, and nobody looks."""
        self._require(source, size, UNWRITTEN)
        self.memory[source - self.start :][:size][self._states(source, size) != WRITTEN] = 0xFF
        ctypes.memmove(to, source, size)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self.counts["bytes uploaded"] += size
        held = source if source in self.pinned else ctypes.string_at(source, size)
        return self._queue(stream, lambda: self._write(to, held, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self.counts["bytes downloaded"] += size
        return self._queue(stream, lambda: self._download(to, source, size))

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        return self._queue(stream, lambda: (self._require(source, size, WRITTEN), self._write(to, source, size)))

    def cuMemsetD8Async(self, to, value, size, stream):
        self.counts["bytes cleared"] += size
        return self._queue(stream, lambda: self._write(to, bytes([value]) * size, size))

    def cuStreamCreate(self, flags):
        self.counts["streams"] += 1
        self.queues.append(deque())
        return 0, len(self.queues) - 1

    def cuEventCreate(self, flags):
        self.events.append((0, 0))
        return 0, len(self.events) - 1

    def cuEventRecord(self, event, stream):
        self.events[event] = stream, self.queued[stream]
        return (0,)

    def cuStreamWaitEvent(self, stream, event, flags):
        recorded = self.events[event]
        return self._queue(stream, lambda: self._reach(*recorded))

    def cuStreamSynchronize(self, stream):
        self.counts["waits"] += 1
        self._reach(stream, self.queued[stream])
        return (0,)

    def cuEventSynchronize(self, event):
        self.counts["waits"] += 1
        self._reach(*self.events[event])
        return (0,)

    def cuEventElapsedTime(self, start, stop):
        return 0, 1e-3

    def cuModuleLoadData(self, image):
        self.counts["loads"] += 1
        return 0, self.edit(image.decode())

    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in module
        return 0, (name.decode(), _kernel(module))

    def cuLaunchKernel(self, function, blocks, grid_y, grid_z, x, y, z, shared, stream, pointers, extra):
        name, kernel = function
        assert blocks > 0 and 0 < x * y <= 1024
        addresses = (ctypes.c_void_p * kernel.parameters).from_address(pointers)
        values = (ctypes.c_uint64 * kernel.parameters)(*(ctypes.c_uint64.from_address(at).value for at in addresses))

        def work():
            runtime = _library((HERE / "runtime.c").read_text(), "-O2")
            runtime.launch(ctypes.byref(self.machine), kernel.code, kernel.registers, blocks, x, y, values)
            if error := self.machine.error.decode():
                self.machine.error = b""
                raise DeviceError(f"{name}: {error}")

        self.counts["launches"] += 1
        return self._queue(stream, work)


@contextmanager
def installed(runner):
    """opcli's GPU is `runner`. All of its own host code runs, down to the calls of the driver."""
    allocate = card.Allocation.__init__

    def watched(allocation, on, size, stream):
        allocate(allocation, on, size, stream)
        with on.driver:
            runner.renew(allocation, size)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, NUMBA_ENABLE_CUDASIM="0"))
        stack.enter_context(mock.patch.object(driver, "load_library", lambda: runner))
        stack.enter_context(mock.patch.object(driver.Driver, "image", driver.Driver.ptx))
        stack.enter_context(mock.patch.object(driver.Driver, "multiply", staticmethod(runner.multiply)))
        stack.enter_context(mock.patch.object(card.Allocation, "__init__", watched))
        stack.callback(card.open_card.cache_clear)
        card.open_card.cache_clear()
        yield runner
