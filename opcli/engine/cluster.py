"""A batch on Dask. A task is one input, and runs the same engine as a plain run.

The client hands each worker one task at a time. So a task has all the worker's threads, and a worker's death has
one suspect.
"""

import contextlib
import logging
import multiprocessing
import operator
import os
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from opcli.engine.batch import Schedule, refused
from opcli.engine.from_file import Task
from opcli.engine.report import Report
from opcli.engine.request import Request
from opcli.engine.worker import Worker
from opcli.errors import InputError
from opcli.host.interrupt import on_interrupt
from opcli.storage.urls import has_credentials, is_url, redacted
from opcli.version import VERSION

PATIENCE = 30  # seconds to wait for a scheduler, and for a worker when there is none
POLL = 0.5  # seconds between two looks at the list of workers
MOST_DEATHS = 2


def _check_link(request: Request, address: str) -> None:
    """Refuse to send a URL's credentials in clear to another machine."""
    link = urlsplit(address if is_url(address) else f"tcp://{address}")
    is_safe = link.scheme in ("tls", "wss", "inproc") or link.hostname in ("127.0.0.1", "::1", "localhost")
    if not is_safe and any(
        has_credentials(place) for value in request.flags.values() for place in str(value).split(",")
    ):
        raise InputError(
            f"a URL holds credentials, which would travel in clear to {redacted(link.geturl())}. "
            "Leave them out, so that the workers use their own, or connect with tls://"
        )


def _absolute(task: Task) -> Task:
    location = task.input and task.input._replace(path=task.input.path.absolute())
    return task._replace(input=location, output=task.output and task.output.absolute())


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
    for logger in ("distributed", "distributed.client", "tornado.application"):  # failures come back as reports
        logging.getLogger(logger).setLevel(logging.CRITICAL)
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
            raise InputError(f"there is no Dask scheduler at {redacted(str(address))}") from error
        yield client


class _Dealer:
    def __init__(self, client: Any, request: Request, tasks: list[Task], done: dict[int, Report]) -> None:
        self.client, self.request, self.tasks, self.done = client, request, tasks, done
        self.waiting, self.deaths, self.seen = deque(range(len(tasks))), Counter[int](), dict[str, Any]()
        self.workers: dict[str, Any] = {}
        """For each address, the future of its `Worker`."""
        self.running: dict[str, tuple[int, Any]] = {}
        self.unfit: dict[str, str] = {}
        self.looked, self.last_alive = 0.0, time.monotonic()

    def _submit(self, address: str, *call: Any) -> Any:
        return self.client.submit(*call, workers=[address], pure=False)

    def _died(self, number: int) -> None:
        """Its input goes to the back of the queue, so that the healthy ones get their workers first."""
        self.deaths[number] += 1
        if self.deaths[number] < MOST_DEATHS:
            return self.waiting.append(number)
        problem = InputError(f"{MOST_DEATHS} workers died while they ran it, perhaps for want of memory")
        self.done[number] = refused(self.request, self.tasks[number].input, problem)

    def _look_at_workers(self) -> None:
        alive, self.looked = set(self.client.nthreads()) - set(self.unfit), time.monotonic()
        for address in self.workers.keys() - alive:
            if address in self.running:
                number, future = self.running.pop(address)
                future.cancel()
                self._died(number)
            del self.workers[address]
        for address in sorted(alive - self.workers.keys()):
            _check_link(self.request, address)
            self.workers[address] = self._submit(address, pickle.loads, pickle.dumps(Worker(VERSION, os.getcwd())))
        self.last_alive = self.looked if alive else self.last_alive
        if not alive and self.unfit:
            raise InputError(
                f"no Dask worker can run opcli ({next(iter(self.unfit.values()))}). Install it on the workers"
            )
        if self.looked - self.last_alive > PATIENCE:
            raise InputError(f"the Dask cluster has had no worker for {PATIENCE} s")

    def _collect(self, address: str) -> None:
        from distributed import KilledWorker

        number, future = self.running.pop(address)
        try:
            self.done[number], seen = pickle.loads(future.result())
            self.seen = seen | self.seen
        except KilledWorker:
            self._died(number)
        except ImportError as error:
            self.unfit[address] = str(error)
            self.waiting.appendleft(number)
        self.looked *= number in self.done

    def step(self) -> None:
        import distributed

        if time.monotonic() - self.looked > POLL:
            self._look_at_workers()
        for address in self.workers.keys() - self.running.keys():
            if self.waiting:
                order = pickle.dumps((self.request, _absolute(self.tasks[number := self.waiting.popleft()]), self.seen))
                self.running[address] = number, self._submit(address, operator.call, self.workers[address], order)
        if not self.running:
            return time.sleep(POLL / 10)
        with contextlib.suppress(TimeoutError):
            distributed.wait([future for _, future in self.running.values()], POLL, "FIRST_COMPLETED")
        for address in [address for address, (_, future) in self.running.items() if future.done()]:
            self._collect(address)


def run_on_cluster(
    request: Request, plan: Schedule, workers: int | None, address: str | None, progress: Callable[[float], None]
) -> Generator[Report, None, None]:
    """The reports, in the order of the tasks. If the cluster fails, those that are left are refused with the cause."""
    if workers:
        workers = max(min(workers, len(plan.tasks)), 1)
        request = replace(request, threads=max(request.thread_count // workers, 1))
    _check_link(request, address or "localhost")
    with contextlib.ExitStack() as stack:
        stack.callback(plan.sweep)  # what a killed worker left
        stack.enter_context(on_interrupt(plan.sweep))
        client, done, failure = stack.enter_context(_client(workers, address)), dict[int, Report](), ""
        stack.enter_context(client.as_current())
        dealer = _Dealer(client, request, plan.tasks, done)
        for number, task in enumerate(plan.tasks):
            try:
                while number not in done and not failure:
                    dealer.step()
                    progress(len(done))
            except InputError as error:
                failure = str(error)
            except (Exception, CancelledError) as error:
                failure = f"the Dask scheduler was lost, or failed ({type(error).__name__})"
            stopped = f"{failure}. With --resume, the same command goes on from here"
            report = done.get(number) or Report(request.name, request.grad, None, status="refused", error=stopped)
            report.input, report.output = task.input and str(task.input), report.output and str(task.output)
            yield report
