"""What a Dask worker runs. It travels as bytes behind a built-in call, so the scheduler needs no opcli."""

import pickle
from dataclasses import replace
from typing import Any

from opcli.engine.batch import attempt, refused
from opcli.errors import InputError
from opcli.host.threads import usable_cores
from opcli.storage.files import Files
from opcli.version import VERSION

PAUSES_AT = 0.7  # of its memory limit, a little before Dask's own default
LEAST_BUDGET = 4 << 20


class Worker:
    """One batch's part of a worker. Dask drops it, with the batch's tables, when the client goes in any way."""

    def __init__(self, version: str, folder: str) -> None:
        """`folder` is the client's working folder, from which relative paths start."""
        self.version, self.folder, self.files = version, folder, Files(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self.version, self.folder)

    def __del__(self) -> None:
        self.files.close()

    def __call__(self, order: bytes) -> bytes:
        from distributed import get_worker

        worker, (request, task, seen) = get_worker(), pickle.loads(order)
        if self.version != VERSION:
            problem = InputError(f"its worker has opcli {VERSION}, and this is {self.version}")
            return pickle.dumps((refused(request, task.input, problem), {}))
        request = replace(request, threads=request.threads or min(worker.state.nthreads, usable_cores()))
        if limit := worker.memory_manager.memory_limit:  # mapped pages count against it
            room = int(PAUSES_AT * limit - worker.monitor.get_process_memory()) // 4
            request = replace(request, memory=min(request.memory, max(room, LEAST_BUDGET)))
        state = worker.state.tasks[worker.get_current_task()]

        def stop_if_cancelled(done: float) -> None:
            if state.state == "cancelled":
                raise InputError("its client has gone")

        self.files.seen |= seen
        report = attempt(request, task, self.files, stop_if_cancelled)
        if task.input and not task.input.inside:
            self.files.seen.pop(str(task.input.path), None)
        if state.state == "cancelled":  # Dask may hold on to a cancelled task's arguments
            self.files.close()
        return pickle.dumps((report, self.files.seen))
