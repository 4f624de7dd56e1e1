"""What a process keeps of a card from call to call: its streams, its loaded kernels and its idle memory."""

import contextlib
import ctypes
import math
import os
from functools import cache
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType, Shape
from opcli.kernels.gpu import driver as cuda
from opcli.kernels.gpu.driver import Driver, Launch

PINNED = -1  # in place of a stream: the pool of host memory
IDLE_SHARE = 8  # at most this part of the card's memory is kept idle


class Allocation:
    """Memory that goes back to its stream's pool. Work on one stream is in order, so the next user needs no wait."""

    __slots__ = "address", "card", "size", "stream"

    def __init__(self, card: "Card", size: int, stream: int) -> None:
        step = max(1 << size.bit_length() >> 4, 512)  # eight sizes for each doubling
        self.card = card
        self.stream = stream
        self.size = max(size + -size % step, step)
        self.address = 0
        try:
            self.address = card.idle[stream, self.size].pop()
        except (KeyError, IndexError):
            self.address = card.fresh(self.size, stream == PINNED)

    def __del__(self) -> None:
        if self.address:
            self.card.idle.setdefault((self.stream, self.size), []).append(self.address)

    def on_host(self, shape: Shape, dtype: Any) -> Array:
        """Pinned memory as an array, which does not keep it alive."""
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * self.size).from_address(self.address)))


class Card:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.name = f"gpu ({driver.name})"
        self.idle: dict[tuple[int, int], list[int]] = {}
        self.launches: dict[Any, Launch] = {}
        self.events: list[int] = []
        with driver:
            self.uploads, self.kernels, self.downloads = (driver.new_stream() for _ in range(3))

    def release(self) -> None:
        """Give the idle memory back. The driver waits for any work that still uses it."""
        for (stream, _), addresses in list(self.idle.items()):
            with contextlib.suppress(IndexError):
                while True:
                    self.driver.free(addresses.pop(), stream == PINNED)

    def fresh(self, size: int, pinned: bool) -> int:
        if (
            sum(key[1] * len(addresses) for key, addresses in list(self.idle.items()))
            > self.driver.memory // IDLE_SHARE
        ):
            self.release()
        try:
            return self.driver.allocate(size, pinned)
        except MemoryError:
            self.release()
            return self.driver.allocate(size, pinned)

    def event(self) -> int:
        """An event, which the caller appends to `events` when done with it."""
        try:
            return self.events.pop()
        except IndexError:
            return self.driver.new_event()

    def empty(self, shape: Shape, dtype: Any, stream: int) -> "DeviceArray":
        dtype = np.dtype(dtype)
        owner = Allocation(self, math.prod(shape) * dtype.itemsize, stream)
        return DeviceArray(owner.address, shape, dtype, owner, self, stream)


@cache
def open_card(ordinal: int = 0) -> Card:
    try:
        if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
            from opcli.kernels.gpu.simulator import Simulator

            return Card(Simulator())
        return Card(Driver(ordinal, cuda.load_library()))
    except Exception as error:  # each missing layer has its own
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"there is no usable GPU: {reason}") from error


class DeviceArray:
    """A contiguous array on a card. `np.asarray` copies it to the host."""

    __slots__ = "address", "card", "dtype", "owner", "shape", "stream"

    def __init__(self, address: int, shape: Shape, dtype: DType, owner: Any, card: Card, stream: int) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.owner = owner
        self.card = card
        self.stream = stream
        """The stream on which the array is written."""

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: math.prod(self.shape) * self.dtype.itemsize)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(self.shape[0])
        rest = self.shape[1:]
        address = self.address + start * math.prod(rest) * self.dtype.itemsize
        return DeviceArray(address, (max(stop - start, 0), *rest), self.dtype, self.owner, self.card, self.stream)

    def reshape(self, *shape: Any) -> "DeviceArray":
        shape = shape[0] if type(shape[0]) is tuple else shape
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        return DeviceArray(self.address, shape, self.dtype, self.owner, self.card, self.stream)

    def view(self, dtype: DType) -> "DeviceArray":
        return DeviceArray(self.address, self.shape, dtype, self.owner, self.card, self.stream)

    def copy_to_host(self) -> Array:
        host = np.empty(self.shape, self.dtype)
        driver = self.card.driver
        if host.size:
            with driver:
                driver.download(host.ctypes.data, self.address, host.nbytes, self.stream)
                driver.wait_for_stream(self.stream)
        return host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy_to_host(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """A result is complete when it is handed out, so it names no stream to wait for."""
        data = self.address if self.size else 0, False
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": None, "version": 3}
