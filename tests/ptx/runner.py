"""The memory and streams of a machine with several cards. A stream's work is done as late or as early as it may."""

import ctypes
import mmap
from collections import Counter, defaultdict, deque
from functools import cache
from types import SimpleNamespace

import numpy as np

from ptx.build import HERE, library
from ptx.translate import Translation

ARENA = 1 << 30
FREE, UNWRITTEN, WRITTEN = range(3)
ORDERS = "at once", "on demand", "uploads first"
"""When queued work is done: as it is queued; only as far as a wait needs; or so, with the first stream far ahead."""


class DeviceError(AssertionError):
    """A call, a kernel or a copy did what a card might not survive."""


class Machine(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("memory", "size", "states", "histories", "sector_times", "backwards")),
        ("is_doomed", ctypes.c_uint64),
        *((name, ctypes.c_uint64) for name in ("watched", "watched_size", "sectors", "loaded", "loaded_wide")),
        *((name, ctypes.c_uint64) for name in ("doubles", "longest_walk")),
        ("error", ctypes.c_char * 256),
    )


@cache
def translated(ptx):
    made = Translation(ptx)
    code = ctypes.CDLL(library(made.source, "-O0")).kernel
    return SimpleNamespace(code=code, registers=len(made.registers), parameters=made.parameters)


@cache
def _runtime():
    return ctypes.CDLL(library((HERE / "runtime.c").read_text(), "-O2"))


def _pages(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)), np.uint8)


class Stream:
    def __init__(self, ordinal, is_eager):
        self.ordinal, self.is_eager = ordinal, is_eager
        self.work, self.queued, self.done = deque(), 0, 0
        self.freed = defaultdict(list)
        """By size, the addresses that later work on this stream may have."""

    def queue(self, work):
        self.work.append(work)
        self.queued += 1
        if self.is_eager:
            self.finish()

    def reach(self, count):
        while self.done < count:
            self.done += 1
            self.work.popleft()()

    def finish(self):
        self.reach(self.queued)


class Runner:
    def __init__(self, order=ORDERS[1], backwards=False, edit=lambda ptx: ptx, capability=(9, 0), processors=1):
        """`edit` changes each kernel's PTX, to plant a fault."""
        self.order, self.edit, self.capability, self.processors = order, edit, capability, processors
        self.has_pools = True
        self.pages = self.memory, self.states, _, _ = [_pages(size) for size in (ARENA, ARENA, 24 * ARENA, ARENA // 8)]
        self.start, *records = (each.ctypes.data for each in self.pages)
        self.machine = Machine(self.start, ARENA, *records, backwards)
        self.used, self.allocated, self.pinned, self.streams = 256, {}, {}, []
        self.counts, self.products, self.loaded, self.opened, self.idle_limits = Counter(), [], [], set(), []
        self.errors = []

    def new_stream(self, ordinal, is_first=False):
        self.streams.append(Stream(ordinal, self.order == "at once" or (self.order == "uploads first" and is_first)))
        return self.streams[-1]

    def finish(self, ordinal):
        for stream in self.streams:
            if stream.ordinal == ordinal:
                stream.finish()

    def _states(self, address, size):
        return self.states[address - self.start :][:size]

    def mark(self, address, size, state):
        self._states(address, size)[:] = state

    def allocate(self, size, ordinal, stream=None):
        """An address that is good at once, or from this point of the stream on. None if there is no room."""
        if stream and stream.freed[size]:
            address = stream.freed[size].pop()
        elif self.used + size > ARENA:
            return None
        else:
            self.counts["allocations"] += 1
            address, self.used = self.start + self.used, self.used + size + -size % 256 + 256
        self.allocated[address] = size, ordinal
        if stream:
            stream.queue(lambda: self.mark(address, size, UNWRITTEN))
        else:
            self.mark(address, size, UNWRITTEN)
        return address

    def free(self, address, stream):
        size, _ = self.allocated.pop(address)
        stream.freed[size].append(address)
        stream.queue(lambda: self.mark(address, size, FREE))

    def ordinal_of(self, address):
        return next((card for start, (size, card) in self.allocated.items() if 0 <= address - start < size), None)

    def is_pinned(self, address):
        return any(0 <= address - start < len(room) for start, room in self.pinned.items())

    def require(self, address, size, least):
        if not self.start <= address <= self.start + ARENA - size or self._states(address, size).min() < least:
            raise DeviceError("a copy or a product uses memory that is unwritten or out of bounds")

    def view(self, address, size):
        return self.memory[address - self.start :][:size]

    def write(self, to, source, size):
        self.require(to, size, UNWRITTEN)
        ctypes.memmove(to, source, size)
        self.mark(to, size, WRITTEN)

    def download(self, to, source, size):
        """Unwritten bytes arrive as NaN. A refused block has them, and nobody looks."""
        self.require(source, size, UNWRITTEN)
        self.view(source, size)[self._states(source, size) != WRITTEN] = 0xFF
        ctypes.memmove(to, source, size)

    def execute(self, name, kernel, blocks, x, y, values):
        if not self.is_pinned(values[1]):
            raise DeviceError(f"{name}: the cell for its fault is not pinned")
        _runtime().launch(ctypes.byref(self.machine), kernel.code, kernel.registers, blocks, x, y, values)
        if error := self.machine.error.decode():
            self.machine.error = b""
            raise DeviceError(f"{name}: {error}")
