"""A batch on Dask. A task is one input, and runs the same engine as a plain run."""

import contextlib
import logging
import multiprocessing
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcli.engine.batch import Schedule, attempt, refused
from opcli.engine.from_file import Task
from opcli.engine.report import Report
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host.interrupt import on_interrupt
from opcli.host.threads import usable_cores
from opcli.storage.files import Files, parse
from opcli.storage.remote import redacted
from opcli.version import VERSION

PATIENCE = 30  # seconds to wait for a scheduler, and for a worker when there is none

# A worker runs one task at a time, on all its threads. So it holds one copy of the shared tensors.
_turn = threading.Lock()
_shared: dict[str, Files] = {}


def _work(batch: str, version: str, request: Request, task: Task) -> Report:
    from distributed import get_worker

    if version != VERSION:
        return refused(request, task.input, InputError(f"its worker has opcli {VERSION}, and this is {version}"))
    threads = request.threads or min(get_worker().state.nthreads, usable_cores())
    with _turn:
        for other in _shared.keys() - {batch}:
            _shared.pop(other).close()
        return attempt(replace(request, threads=threads), task, _shared.setdefault(batch, Files()))


def _release(batch: str) -> None:
    with _turn:
        _shared.pop(batch, Files()).close()


def _anywhere(text: str) -> str:
    """A place as a worker with another working folder finds it. A dataset's name or a URL stays as it is."""
    return os.path.join(os.getcwd(), text) if os.path.exists(parse(text).path) else text


def _portable(request: Request) -> Request:
    flags = dict(request.flags)
    if "epmap" in flags:
        flags["epmap"] = ",".join(_anywhere(place.strip()) for place in flags["epmap"].split(","))
    pairs = (binding.partition("=") for binding in request.bindings)
    bindings = tuple(name + sign + (source and _anywhere(source)) for name, sign, source in pairs)
    return replace(request, flags=flags, bindings=bindings, supplements=tuple(map(_anywhere, request.supplements)))


def _absolute(task: Task) -> Task:
    location = task.input and replace(task.input, path=task.input.path.absolute())
    return replace(task, input=location, output=task.output and Path(task.output).absolute())


def _kill_workers() -> None:
    for process in multiprocessing.active_children():
        process.kill()
        process.join(1)


@contextlib.contextmanager
def _client(workers: int | None, address: str | None) -> Iterator[Any]:
    try:
        import dask
        import distributed
    except ImportError as error:
        raise InputError("--workers and --scheduler need Dask: install opcli with the extra [cluster]") from error
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # failures come back as reports
    with contextlib.ExitStack() as stack:
        if workers:
            stack.enter_context(on_interrupt(_kill_workers))
            stack.enter_context(
                dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []})
            )
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                memory_limit=0,  # the engine keeps its own budget, and mapped pages would count against Dask's
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
            )
            address = stack.enter_context(cluster)
        try:
            client = stack.enter_context(distributed.Client(address, timeout=PATIENCE, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(
                f"there is no Dask scheduler at {redacted(str(address)) if '://' in str(address) else address}"
            ) from error
        yield client


def _results(client: Any, futures: list[Any]) -> Iterator[Any]:
    """Each future in turn, once it is done. With no worker left that would never be."""
    import distributed

    for future in futures:
        while not future.done():
            with contextlib.suppress(TimeoutError):
                distributed.wait([future], timeout=2)
            try:
                if not future.done():
                    client.wait_for_workers(1, timeout=PATIENCE)
            except TimeoutError as error:
                raise InputError(
                    f"the Dask cluster has had no worker for {PATIENCE} s. --resume goes on from here"
                ) from error
        yield future


def run_on_cluster(
    request: Request, plan: Schedule, workers: int | None, address: str | None, progress: Callable[[float], None]
) -> Iterator[Report]:
    batch, sent = uuid.uuid4().hex, _portable(request)
    if workers:
        workers = max(min(workers, len(plan.tasks)), 1)
        sent = replace(sent, threads=max(request.thread_count // workers, 1))
    with contextlib.ExitStack() as stack:
        stack.callback(plan.sweep)  # what a killed worker left
        stack.enter_context(on_interrupt(plan.sweep))
        client = stack.enter_context(_client(workers, address))
        with client.as_current():
            futures = [client.submit(_work, batch, VERSION, sent, _absolute(task), pure=False) for task in plan.tasks]
            for done, (task, future) in enumerate(zip(plan.tasks, _results(client, futures), strict=True), 1):
                try:
                    report = future.result()
                except Exception as error:  # its workers kept dying, or lack opcli
                    report = refused(request, task.input, error)
                report.input, report.output = task.input and str(task.input), report.output and str(task.output)
                progress(done)
                yield report
        client.run(_release, batch, on_error="ignore")
