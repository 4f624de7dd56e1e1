"""What a Dask worker runs. It travels as bytes behind a built-in call, so the scheduler needs no opcli."""

import pickle
from dataclasses import replace
from typing import Any, NamedTuple

from opcli.engine.batch import parts
from opcli.engine.batch.item import Item, attempt, compute_here, prepare_file
from opcli.engine.batch.report import refused
from opcli.engine.prepare import Prepared
from opcli.engine.request import Request
from opcli.engine.run.loop import Outcome, Progress
from opcli.errors import InputError
from opcli.host.threads import usable_cores
from opcli.storage.files import Files
from opcli.storage.sink import Sink
from opcli.version import VERSION

PAUSES_AT = 0.7  # of its memory limit, a little before Dask's own default
LEAST_BUDGET = 4 << 20


class Order(NamedTuple):
    """An item, or a part of one."""

    request: Request
    item: Item
    part: parts.PartOrder | None = None
    least_parts: int = 0
    """An item that can be cut into so many parts is handed back. 0 means never."""


class Divisible(BaseException):
    """A worker's answer for an item that is worth sharing. Its argument is the memory budget to cut it by."""


class Worker:
    """One batch's part of a worker. Dask drops it, with the batch's tables, when the client goes in any way."""

    def __init__(self, version: str, folder: str) -> None:
        """`folder` is the client's working folder, from which relative paths start."""
        self.version = version
        self.folder = folder
        self.files = Files(folder)
        self._shared: dict[Item, Prepared] = {}
        """The item whose part it ran last."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self.version, self.folder)

    def __del__(self) -> None:
        self.files.close()

    def _answer(self, order: Order, progress: Progress) -> Any:
        """A report, `Divisible`, or what `run_part` gives."""
        request, item, part, least_parts = order

        def compute(prepared: Prepared, sink: Sink) -> Outcome:
            if least_parts and len(parts.divide(prepared.bound, least_parts)) == least_parts:
                raise Divisible(request.memory)
            return compute_here(item, progress, prepared, sink)

        try:
            if self.version != VERSION:
                raise InputError(f"its worker has opcli {VERSION}, and this is {self.version}")
            if part is None:
                self._shared = {}
                return attempt(request, item, self.files, compute)
            with self.files.blaming_changes():
                if item not in self._shared:
                    self._shared = {item: prepare_file(request, item.input, self.files).narrowed()}
                return parts.run_part(self._shared[item], part, item.folder, progress)
        except Divisible as divisible:
            return divisible
        except Exception as error:
            return refused(request, item.input, error)

    def __call__(self, message: bytes) -> bytes:
        from distributed import get_worker

        worker = get_worker()
        order, seen = pickle.loads(message)
        request = replace(order.request, threads=order.request.threads or min(worker.state.nthreads, usable_cores()))
        if (limit := worker.memory_manager.memory_limit) and not order.part:  # mapped pages count against it
            room = int(PAUSES_AT * limit - worker.monitor.get_process_memory()) // 4
            request = replace(request, memory=min(request.memory, max(room, LEAST_BUDGET)))
        state = worker.state.tasks[worker.get_current_task()]

        def stop_if_cancelled(done: float) -> None:
            if state.state == "cancelled":
                raise InputError("its client has gone")

        self.files.seen |= seen
        answer = self._answer(order._replace(request=request), stop_if_cancelled)
        if order.item.input and not order.item.input.inside:
            self.files.seen.pop(str(order.item.input.path), None)
        if state.state == "cancelled":  # Dask may hold on to a cancelled task's arguments
            self._shared = {}
            self.files.close()
        return pickle.dumps((answer, self.files.seen))
