"""Queues kernels on one stream of a card. Only `wait` makes the host wait."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opcli.host import DType, Shape, is_bfloat16
from opcli.kernels import Fault
from opcli.kernels.gpu.card import Card, DeviceArray, Pinned, Stream
from opcli.kernels.gpu.driver import Variant
from opcli.kernels.gpu.products import Factor, Product
from opcli.kernels.launch import Launcher
from opcli.kernels.signature import Kernel, describe

VECTOR = 16  # bytes

_kept = threading.local()


def _flatten(args: tuple[Any, ...], values: list[Any], kinds: list[Any]) -> None:
    """Append the kernel's parameters, and enough of their types to tell its specialisations apart."""
    for arg in args:
        kind = type(arg)
        if kind is DeviceArray:
            shape = arg.shape
            values += (arg.address, shape[0], shape[1]) if len(shape) == 2 else (arg.address, shape[0], 1)
            kinds += arg.dtype.num, len(shape)
        elif arg is None:
            values += 0, 0, 0
            kinds.append(None)
        elif issubclass(kind, tuple):
            _flatten(arg, values, kinds)
        elif kind in (int, float, bool):
            values.append(arg)
            kinds.append(kind)
        else:
            raise TypeError(f"a GPU kernel cannot take {arg!r}")


class FaultCell:
    """Host memory in which a kernel notes a bad item, so that a good run copies nothing back."""

    def __init__(self, memory: Pinned) -> None:
        """It takes the first 8 bytes."""
        self.memory = memory
        self.value = memory.array(0, (1,), np.int64)
        self.value[0] = -1

    def check(self) -> None:
        """Raise the fault that was noted, if any. The kernels must be done."""
        if (item := int(self.value[0])) >= 0:
            self.value[0] = -1
            raise Fault(item)


class StreamLauncher(Launcher):
    """The launcher for one stream of a card. It is used inside `with card.driver`."""

    module = "cuda"
    panel_bytes = 256 << 20

    def __init__(self, stream: Stream, fault: FaultCell) -> None:
        self.stream = stream
        self.handle = stream.handle
        self.card = stream.card
        self.driver = stream.card.driver
        self.fault = fault
        self.spans: list[tuple[int, int]] | None = None
        """If it is a list, it gets the two events around each launch."""

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = self.card.event()
        stop = self.card.event()
        self.driver.record(start, self.handle)
        yield
        self.driver.record(stop, self.handle)
        assert self.spans is not None
        self.spans.append((start, stop))

    def _queue(self, call: Any, *args: Any) -> None:
        if self.spans is None:
            return call(*args)
        with self._timed():
            call(*args)

    def run(
        self,
        kernel: Kernel,
        items: int,
        item_bytes: float,
        *args: Any,
        team: int = 1,
        lanes: int = 1,
        apart: bool = False,
    ) -> None:
        if items == 0:
            return
        driver = self.driver
        threads = max(team, driver.block)
        values = [items, self.fault.memory.address]
        kinds = [kernel, lanes, threads]
        _flatten(args, values, kinds)
        if (launch := self.card.launches.get(key := tuple(kinds))) is None:
            layout = "".join("d" if type(value) is float else "q" for value in values)
            launch = self.card.launches[key] = driver.load(
                kernel, Variant(tuple(map(describe, args)), lanes, threads), layout
            )
        teams = threads // team if apart or team <= driver.warp else 1
        self._queue(launch, min(-(-items // teams), driver.most_blocks), team, teams, self.handle, values)

    def team_for(self, steps: int, most: int = 32) -> int:
        return min(1 << max(steps - 1, 0).bit_length(), most, self.driver.most_threads)

    def lanes_for(self, *arrays: Any, peeled: bool = False) -> int:
        lanes = 1
        misfit = 0
        for array in arrays:
            if array is not None:
                size = array.dtype.itemsize
                lanes = max(lanes, VECTOR // size)
                # A vector of more than 16 bytes moves in parts of 16.
                misfit |= array.address % VECTOR // size | (0 if peeled else array.shape[1])
        misfit |= lanes
        return misfit & -misfit

    def empty(self, shape: Shape, dtype: Any) -> DeviceArray:
        return self.stream.empty(shape, np.dtype(dtype))

    def clear(self, array: DeviceArray) -> DeviceArray:
        if size := array.nbytes:
            self._queue(self.driver.clear, array.address, size, self.handle)
        return array

    def zeros(self, shape: Shape, dtype: Any) -> DeviceArray:
        return self.clear(self.empty(shape, dtype))

    def write(self, to: DeviceArray, array: Any) -> None:
        if array.size and type(array) is DeviceArray:
            self._queue(self.driver.copy, to.address, array.address, array.nbytes, self.handle)
        elif array.size:
            array = np.ascontiguousarray(array)
            self.driver.upload(to.address, array.ctypes.data, array.nbytes, self.handle)

    def put(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        self.write(placed := self.empty(array.shape, array.dtype), array)
        return placed

    def factor_type(self, a: DType, b: DType, computed: DType) -> DType:
        """Tensor cores take two factors of one 16-bit type, and bfloat16 from compute capability 8 on."""
        is_pair = a.itemsize == b.itemsize == 2 and is_bfloat16(a) == is_bfloat16(b)
        return a if is_pair and (self.driver.capability >= (8, 0) or not is_bfloat16(a)) else computed

    def matmul(
        self,
        a: Any,
        b: Any,
        out: Any,
        *,
        flip_a: bool = False,
        flip_b: bool = False,
        add: bool = False,
        scale: float = 1,
    ) -> None:
        if (depth := a.shape[not flip_a]) and out.size:
            factors = Factor(a.address, flip_a), Factor(b.address, flip_b)
            sizes = len(out), out.shape[1], depth
            product = Product(a.dtype.name, out.dtype.name, *factors, out.address, *sizes, scale, float(add))
            self._queue(self.driver.multiply, product, self.handle)
        elif not add:
            self.clear(out)

    def wait(self) -> None:
        self.driver.wait_for_stream(self.handle)
        self.fault.check()


def launcher_on(card: Card, handle: int, kind: type[Stream] = Stream) -> StreamLauncher:
    """Each thread keeps its own launchers, and for each card one cell for their faults."""
    kept: dict[Any, Any] = vars(_kept)
    if (found := kept.get((card, handle, kind))) is None:
        if card not in kept:
            kept[card] = FaultCell(Pinned(card.driver, 8))
        found = kept[card, handle, kind] = StreamLauncher(kind(card, handle), kept[card])
    return found
