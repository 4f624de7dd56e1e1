"""The GPU. Uploads, kernels and downloads each have a stream, so that one block's copies overlap another's kernels."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from opcli.devices.device import Device
from opcli.errors import InputError, Option
from opcli.host import Array, threads
from opcli.kernels.gpu.card import Card, Pinned, Stream
from opcli.kernels.gpu.launch import FaultCell, StreamLauncher
from opcli.ops.job import Block

ALIGNMENT = 256  # bytes
COPIED = 4 << 20  # bytes that one thread copies at a time, to or from pinned memory


def out_of_memory(card: Card) -> InputError:
    return InputError(
        f"{card.name} is out of memory. It must hold the tables, their gradients and two blocks: lower ",
        Option("memory"),
        ", or give ",
        Option("is_sparse", True),
        " if the operator has it",
    )


def not_contiguous(name: str) -> InputError:
    return InputError(f"{name} is on the GPU and is not contiguous. Pass a contiguous copy")


class Gpu(Device):
    lag = 1
    budget = 512 << 20
    launcher: StreamLauncher

    def __init__(self, launcher: StreamLauncher, thread_count: int | None) -> None:
        self.card = card = launcher.card
        self.driver = card.driver
        self.name = card.name
        self._threads = thread_count
        self._uploads = Stream(card, card.uploads)
        super().__init__(StreamLauncher(launcher.stream, launcher.fault))  # each block gives it a cell of its own
        self._own_fault = launcher.fault
        self._seconds = {"kernel": 0.0, "transfer": 0.0}
        self._in_flight: list[list[Any]] = []
        """For each block, the memory that no other may have until it is done."""

    def __enter__(self) -> None:
        self.driver.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        try:
            for stream in (self.card.uploads, self.launcher.handle, self.card.downloads) if error else ():
                self.driver.wait_for_stream(stream)
            self._in_flight.clear()
        finally:
            self.driver.__exit__()
        if isinstance(error, MemoryError) and "GPU" in str(error):
            raise out_of_memory(self.card) from error

    def _copy(self, to: Array, source: Array) -> None:
        to = to.reshape(-1)
        source = source.reshape(-1)
        parts = [slice(at, at + COPIED // to.itemsize) for at in range(0, len(to), COPIED // to.itemsize)]
        threads.each(parts, lambda part: np.copyto(to[part], source[part]), self._threads or threads.usable_cores())

    def _mark(self, stream: int) -> int:
        self.driver.record(event := self.card.event(), stream)
        return event

    def _staging(self, arrays: Mapping[str, Array]) -> tuple[Pinned, dict[str, Array]]:
        """Pinned memory with a place for each of a block's arrays, after that for its fault."""
        sizes = (array.nbytes + -array.nbytes % ALIGNMENT for array in arrays.values())
        *starts, size = accumulate(sizes, initial=ALIGNMENT)
        try:
            memory = self.card.staging.pop()
        except IndexError:
            memory = None
        if memory is None or memory.size < size:
            memory = Pinned(self.driver, size + size // 8)  # the next block may be a little larger
        places = zip(arrays.items(), starts, strict=True)
        return memory, {name: memory.array(start, array.shape, array.dtype) for (name, array), start in places}

    def start(self, kernels: Callable[[Block], None], block: Block, outputs: Mapping[str, bool]) -> Callable[[], None]:
        card = self.card
        driver = self.driver
        gpu = self.launcher
        placed = block.holding(block)
        on_host = {
            name: array for name, array in (*block.items(), ("", block.offsets)) if isinstance(array, np.ndarray)
        }
        memory, staged = self._staging(on_host)
        gpu.fault = fault = FaultCell(memory)
        self._in_flight.append([placed, memory])
        for name in on_host.keys() - outputs:
            self._copy(staged[name], on_host[name])
        marks = [self._mark(card.uploads)]
        for name, array in staged.items():
            placed[name] = (gpu.stream if name in outputs else self._uploads).empty(array.shape, array.dtype)
            if array.size and name not in outputs:
                driver.upload(placed[name].address, array.ctypes.data, array.nbytes, card.uploads)
        placed.offsets = placed.pop("", block.offsets)
        marks.append(self._mark(card.uploads))
        driver.follow(gpu.handle, marks[-1])
        marks.append(self._mark(gpu.handle))
        for name in on_host.keys() & outputs:
            if outputs[name]:
                gpu.clear(placed[name])
        kernels(placed.holding(placed))  # a copy, so that no upload is let go of while it is in use
        gpu.fault = self._own_fault
        marks.append(self._mark(gpu.handle))
        driver.follow(card.downloads, marks[-1])
        marks.append(self._mark(card.downloads))
        for name in on_host.keys() & outputs:
            if staged[name].size:
                driver.download(staged[name].ctypes.data, placed[name].address, staged[name].nbytes, card.downloads)
        marks.append(self._mark(card.downloads))

        def wait() -> None:
            driver.wait_for_event(marks[-1])
            for at, phase in enumerate(("transfer", "kernel", "transfer")):
                self._seconds[phase] += driver.seconds(*marks[2 * at : 2 * at + 2])
            card.events += marks
            fault.check()
            for name in on_host.keys() & outputs:
                self._copy(on_host[name], staged[name])
            self._in_flight.pop(0)
            card.staging.append(memory)

        return wait

    def seconds(self) -> dict[str, float]:
        return self._seconds
