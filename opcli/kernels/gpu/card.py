"""What a process keeps of a card from call to call, and arrays on it."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from threading import get_ident
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType, Shape
from opcli.kernels.gpu.driver import Driver, DriverError, Launch

DEFAULT_STREAMS = 0, 1  # two names of the one that a context has from the start


class Card:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.name = f"gpu ({driver.name})"
        self.launches: dict[Any, Launch] = {}
        self.events: list[int] = []
        self.staging: list[Pinned] = []
        """The host memory that blocks have gone through, and that none uses now."""
        with driver:
            self.uploads, self.kernels, self.downloads = (driver.new_stream() for _ in range(3))

    def event(self) -> int:
        """An event, which the caller appends to `events` when done with it."""
        try:
            return self.events.pop()
        except IndexError:
            return self.driver.new_event()


@contextlib.contextmanager
def needing_a_gpu() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each missing layer has its own
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"there is no usable GPU: {reason}") from error


@cache
def _card(ordinal: int) -> Card:
    with needing_a_gpu():
        if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
            from opcli.kernels.gpu.simulator import Simulator

            return Card(Simulator())
        return Card(Driver(ordinal))


def open_card(ordinal: int = 0) -> Card:
    return _card(ordinal)


class Pinned:
    """Host memory that a card can reach."""

    def __init__(self, driver: Driver, size: int) -> None:
        self.address = 0
        self.size = size
        self._driver = driver
        with driver:
            self.address = driver.allocate_pinned(size)

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():
            with contextlib.suppress(DriverError), self._driver:
                self._driver.free_pinned(self.address)

    def array(self, offset: int, shape: Shape, dtype: Any) -> Array:
        """A part of it, which does not keep it alive."""
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * self.size).from_address(self.address)), offset)


class Stream:
    """A stream, and the memory for the work on it. A caller may destroy its own as soon as the call is over."""

    def __init__(self, card: Card, handle: int) -> None:
        self.card = card
        self.handle = handle
        self._is_lasting = handle in (*DEFAULT_STREAMS, card.uploads, card.kernels)
        self.borrower = 0
        """The thread that is within a call on this stream, with the card's context current."""

    def reach(self) -> int:
        """A stream that exists, and on which work follows all that was queued on this one."""
        if self._is_lasting or self.borrower == get_ident():
            return self.handle
        with self.card.driver:
            self.card.driver.wait_for_all()
        return self.card.kernels

    def empty(self, shape: Shape, dtype: DType) -> "DeviceArray":
        owner = Allocation(self, math.prod(shape) * dtype.itemsize)
        return DeviceArray(owner.address, shape, dtype, owner, self)


class Allocation:
    """Memory from the driver's pool, which gets it back in the stream's order."""

    __slots__ = "address", "stream"

    def __init__(self, stream: Stream, size: int) -> None:
        self.stream = stream
        self.address = 0
        if size:
            self.address = stream.card.driver.allocate(size, stream.handle)

    def __del__(self) -> None:
        if not self.address or sys.is_finalizing():
            return
        stream = self.stream
        driver = stream.card.driver
        if stream.borrower == get_ident():
            return driver.free(self.address, stream.handle)
        with contextlib.suppress(DriverError), driver:  # a context that has failed has no memory to give back
            driver.free(self.address, stream.reach())


class DeviceArray:
    """A contiguous array on a card. `np.asarray` copies it to the host."""

    __slots__ = "address", "dtype", "owner", "shape", "stream"

    def __init__(self, address: int, shape: Shape, dtype: DType, owner: Any, stream: Stream) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.owner = owner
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
        return DeviceArray(address, (max(stop - start, 0), *rest), self.dtype, self.owner, self.stream)

    def reshape(self, *shape: Any) -> "DeviceArray":
        shape = shape[0] if type(shape[0]) is tuple else shape
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        return DeviceArray(self.address, shape, self.dtype, self.owner, self.stream)

    def view(self, dtype: DType) -> "DeviceArray":
        return DeviceArray(self.address, self.shape, dtype, self.owner, self.stream)

    def copy_to_host(self) -> Array:
        host = np.empty(self.shape, self.dtype)
        driver = self.stream.card.driver
        if host.size:
            with driver:
                driver.download(host.ctypes.data, self.address, host.nbytes, stream := self.stream.reach())
                driver.wait_for_stream(stream)
        return host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy_to_host(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """A result is complete when it is handed out, so it names no stream to wait for."""
        data = self.address if self.size else 0, False
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": None, "version": 3}
