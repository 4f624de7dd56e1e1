"""The functions of libcuda, libcudart and libcublas, on a runner. The annotations are their C signatures.

One that succeeds returns nothing. A misuse raises, and the test fails when the runner is removed.
"""

import ctypes
import itertools
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint
from ctypes import c_uint64 as word

import ml_dtypes
import numpy as np

from ptx.runner import ARENA, UNWRITTEN, WRITTEN, translated

OutInt, OutWord, OutFloat = POINTER(c_int), POINTER(word), POINTER(c_float)
INVALID_VALUE, OUT_OF_MEMORY = 1, 2
CARDS = 4
DATA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
COMPUTE_TYPES = {68: np.float32, 70: np.float64}  # the others allow TF32, or sums in 16 bits

_handles = itertools.count(1 << 40, 16)


class ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.device = [], 0


current = ThreadState()


class Api:
    def __init__(self, runner, ptx_of):
        """`ptx_of` has the PTX from which each image was linked."""
        self.runner, self.counts, self.ptx_of = runner, runner.counts, ptx_of
        self.objects = {}
        """By handle: a context's card, and the streams, events, pools, modules, functions and cuBLAS's streams."""
        self.defaults = [runner.new_stream(ordinal) for ordinal in range(CARDS)]

    def _new(self, out, thing):
        out[0] = next(_handles)
        self.objects[out[0]] = thing

    def is_stale(self):
        """An array that outlived its test is being freed."""
        return bool(current.contexts) and current.contexts[-1] not in self.objects

    def _card(self):
        assert current.contexts, "no context is current"
        return self.objects[current.contexts[-1]]

    def _stream(self, handle):
        if handle < 3:
            return self.defaults[self._card()]
        assert handle in self.objects, "the stream was destroyed"
        assert self.objects[handle].ordinal == self._card(), "the stream is another card's"
        return self.objects[handle]

    # Cards and contexts

    def cuInit(self, flags: c_uint):
        assert flags == 0

    def cuDeviceGet(self, device: OutInt, ordinal: c_int):
        device[0] = ordinal

    def cuDeviceGetName(self, name: word, size: c_int, device: c_int):
        ctypes.memmove(name, b"PTX runner\0", 11)

    def cuDeviceGetAttribute(self, value: OutInt, attribute: c_int, device: c_int):
        major, minor = self.runner.capability
        value[0] = {16: self.runner.processors, 75: major, 76: minor, 115: self.runner.has_pools}[attribute]

    def cuDeviceTotalMem(self, size: OutWord, device: c_int):
        size[0] = 8 * ARENA

    def cuDevicePrimaryCtxRetain(self, context: OutWord, device: c_int):
        self.runner.opened.add(device)
        self._new(context, device)

    def cuDevicePrimaryCtxGetState(self, device: c_int, flags: OutInt, is_active: OutInt):
        is_active[0] = 1

    def cuCtxPushCurrent(self, context: word):
        current.contexts.append(context)

    def cuCtxPopCurrent(self, context: OutWord):
        context[0] = current.contexts.pop()

    def cuCtxSynchronize(self):
        self.counts["waits"] += 1
        self.runner.finish(self._card())

    # Memory

    def cuPointerGetAttribute(self, value: OutInt, attribute: c_int, address: word):
        assert attribute == 9, "the card's ordinal"
        if (ordinal := self.runner.ordinal_of(address)) is None:
            return INVALID_VALUE
        value[0] = ordinal

    def cuMemPoolCreate(self, pool: OutWord, properties: OutInt):
        kind, handle_types, place, ordinal = properties[:4]
        assert self.runner.has_pools and (kind, handle_types, place) == (1, 0, 1)
        self._new(pool, ordinal)

    def cuMemPoolSetAttribute(self, pool: word, attribute: c_int, value: OutWord):
        assert pool in self.objects and attribute == 4, "the release threshold"
        self.runner.idle_limits.append(value[0])

    def _allocate(self, address, size, ordinal, stream=None):
        assert size
        address[0] = self.runner.allocate(size, ordinal, stream) or 0
        return None if address[0] else OUT_OF_MEMORY

    def cuMemAllocFromPoolAsync(self, address: OutWord, size: word, pool: word, stream: word):
        return self._allocate(address, size, self.objects[pool], self._stream(stream))

    def cuMemFreeAsync(self, address: word, stream: word):
        self.runner.free(address, self._stream(stream))

    def cuMemAlloc(self, address: OutWord, size: word):
        return self._allocate(address, size, self._card())

    def cuMemFree(self, address: word):
        self.runner.finish(self._card())
        self.runner.free(address, self._stream(0))
        self._stream(0).finish()

    def cuMemHostAlloc(self, address: OutWord, size: word, flags: c_uint):
        assert current.contexts and flags == 3, "portable and mapped"
        self.counts["allocations"] += 1
        room = np.full(size, 0x7F, np.uint8)
        address[0] = room.ctypes.data
        self.runner.pinned[address[0]] = room

    def cuMemFreeHost(self, address: word):
        self.runner.finish(self._card())
        del self.runner.pinned[address]

    def cuMemcpyHtoDAsync(self, to: word, source: word, size: word, stream: word):
        self.counts["bytes uploaded"] += size
        held = source if self.runner.is_pinned(source) else ctypes.string_at(source, size)
        self._stream(stream).queue(lambda: self.runner.write(to, held, size))

    def cuMemcpyDtoHAsync(self, to: word, source: word, size: word, stream: word):
        self.counts["bytes downloaded"] += size
        self._stream(stream).queue(lambda: self.runner.download(to, source, size))

    def cuMemcpyDtoDAsync(self, to: word, source: word, size: word, stream: word):
        self._stream(stream).queue(lambda: self.runner.require(source, size, WRITTEN))
        self._stream(stream).queue(lambda: self.runner.write(to, source, size))

    def cuMemsetD8Async(self, to: word, value: ctypes.c_ubyte, size: word, stream: word):
        self.counts["bytes cleared"] += size
        self._stream(stream).queue(lambda: self.runner.write(to, bytes([value]) * size, size))

    # Streams and events

    def cuStreamCreate(self, stream: OutWord, flags: c_uint):
        assert flags == 1, "not blocking"
        self.counts["streams"] += 1
        self._new(stream, self.runner.new_stream(self._card(), is_first=len(self.runner.streams) == CARDS))

    def cuStreamSynchronize(self, stream: word):
        self.counts["waits"] += 1
        self._stream(stream).finish()

    def cuStreamWaitEvent(self, stream: word, event: word, flags: c_uint):
        other, count = self.objects[event]
        self._stream(stream).queue(lambda: other.reach(count))

    def cuEventCreate(self, event: OutWord, flags: c_uint):
        self._new(event, (self._stream(0), 0))

    def cuEventRecord(self, event: word, stream: word):
        self.objects[event] = self._stream(stream), self._stream(stream).queued

    def cuEventSynchronize(self, event: word):
        self.counts["waits"] += 1
        stream, count = self.objects[event]
        stream.reach(count)

    def cuEventElapsedTime(self, milliseconds: OutFloat, start: word, stop: word):
        for stream, count in (self.objects[start], self.objects[stop]):
            assert stream.done >= count, "the event has not happened yet"
        milliseconds[0] = 1e-3

    # Kernels

    def cuModuleLoadData(self, module: OutWord, image: word):
        self.counts["loads"] += 1
        head = ctypes.string_at(image, 64)  # an ELF header, which fixes the size
        found = next(each for each in self.ptx_of if each[:64] == head and each == ctypes.string_at(image, len(each)))
        ptx = self.ptx_of[found].decode()
        assert ".target sm_{}{}".format(*self.runner.capability) in ptx
        self.runner.loaded.append(ptx)
        self._new(module, (self._card(), found, ptx))

    def cuModuleGetFunction(self, function: OutWord, module: word, name: c_char_p):
        ordinal, image, ptx = self.objects[module]
        assert b".text." + name + b"\0" in image
        self._new(function, (ordinal, name.decode(), translated(self.runner.edit(ptx))))

    def cuLaunchKernel(
        self,
        function: word,
        blocks: c_uint,
        blocks_y: c_uint,
        blocks_z: c_uint,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        shared: c_uint,
        stream: word,
        pointers: POINTER(OutWord),
        extra: word,
    ):
        ordinal, name, kernel = self.objects[function]
        assert ordinal == self._card() and blocks > 0 and 0 < x * y <= 1024
        assert (blocks_y, blocks_z, z, shared, extra) == (1, 1, 1, 0, 0)
        values = (word * kernel.parameters)(*(each[0] for each in pointers[: kernel.parameters]))
        self.counts["launches"] += 1
        self._stream(stream).queue(lambda: self.runner.execute(name, kernel, blocks, x, y, values))

    # The runtime, as CuPy and PyTorch call it

    def cudaRuntimeGetVersion(self, version: OutInt):
        version[0] = 13000

    cudaDriverGetVersion = cudaRuntimeGetVersion

    def cudaGetLastError(self):
        pass

    def cudaGetDriverEntryPointByVersion(self):
        pass

    def cudaGetDeviceProperties(self, properties: OutInt, device: c_int):
        ctypes.memset(properties, 0, 1008)
        properties[90], properties[91] = self.runner.capability

    def cudaDeviceGetStreamPriorityRange(self, least: OutInt, greatest: OutInt):
        least[0], greatest[0] = 0, -3

    def cudaGetDeviceCount(self, count: OutInt):
        count[0] = CARDS

    def cudaGetDevice(self, device: OutInt):
        device[0] = self._card() if current.contexts else current.device

    def cudaSetDevice(self, device: c_int):
        current.device = device

    def cudaMalloc(self, address: OutWord, size: word):
        return self._allocate(address, size, current.device)

    def cudaFree(self, address: word):
        self.runner.allocated.pop(address, None)

    def cudaStreamCreateWithPriority(self, stream: OutWord, flags: c_uint, priority: c_int):
        self._new(stream, self.runner.new_stream(current.device))

    def cudaStreamDestroy(self, stream: word):
        """Its work is still done, when the card is waited for."""
        self.objects.pop(stream, None)

    def cudaStreamIsCapturing(self, stream: word, status: OutInt):
        status[0] = 0

    cudaStreamGetCaptureInfo = cudaStreamIsCapturing

    def _runtime_stream(self, handle):
        return self.defaults[current.device] if handle < 3 else self.objects[handle]

    def cudaStreamSynchronize(self, stream: word):
        self._runtime_stream(stream).finish()

    def cudaMemcpyAsync(self, to: word, source: word, size: word, kind: c_int, stream: word):
        copy = self.runner.download if kind == 2 else self.runner.write
        self._runtime_stream(stream).queue(lambda: copy(to, source, size))

    # cuBLAS

    def cublasCreate_v2(self, handle: OutWord):
        self._new(handle, self._stream(0))

    def cublasSetStream_v2(self, handle: word, stream: word):
        assert self.objects[handle].ordinal == self._card(), "the handle is another card's"
        self.objects[handle] = self._stream(stream)

    def _matrix(self, address, kind, rows, columns, leading, least):
        """Column-major, as cuBLAS has it."""
        assert leading == rows, "opcli's matrices are contiguous"
        self.runner.require(address, size := rows * columns * np.dtype(DATA_TYPES[kind]).itemsize, least)
        return self.runner.view(address, size).view(DATA_TYPES[kind]).reshape(columns, rows).T

    def cublasGemmEx(
        self,
        handle: word,
        flip_a: c_int,
        flip_b: c_int,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: word,
        a: word,
        a_type: c_int,
        lda: c_int,
        b: word,
        b_type: c_int,
        ldb: c_int,
        beta: word,
        c: word,
        c_type: c_int,
        ldc: c_int,
        compute_type: c_int,
        algorithm: c_int,
    ):
        real = COMPUTE_TYPES[compute_type]
        assert a_type == b_type and DATA_TYPES[c_type] is real and (a_type == 1) == (c_type == 1)
        assert a_type != 14 or self.runner.capability >= (8, 0)
        alpha, beta = (np.frombuffer(ctypes.string_at(at, real().itemsize), real)[0] for at in (alpha, beta))

        def work():
            left = self._matrix(a, a_type, *((k, m) if flip_a else (m, k)), lda, WRITTEN).astype(real)
            right = self._matrix(b, b_type, *((n, k) if flip_b else (k, n)), ldb, WRITTEN).astype(real)
            out = self._matrix(c, c_type, m, n, ldc, WRITTEN if beta else UNWRITTEN)
            with np.errstate(all="ignore"):
                product = (left.T if flip_a else left) @ (right.T if flip_b else right)
                out[...] = alpha * product + (beta * out if beta else 0)
            self.runner.mark(c, out.nbytes, WRITTEN)

        self.runner.products.append((np.dtype(DATA_TYPES[a_type]).name, m, n, k))
        self.objects[handle].queue(work)
