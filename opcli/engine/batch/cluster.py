"""A batch on Dask. An order is one input, or a part of a large one, and runs the same engine as a plain run.

The client hands each worker one order at a time, which Dask's scheduler has no setting for. So an order has all the
worker's threads, and a worker's death has one suspect.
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
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from opcli.engine.batch import parts
from opcli.engine.batch.item import Item, attempt
from opcli.engine.batch.report import Report, refused
from opcli.engine.batch.schedule import Schedule
from opcli.engine.batch.worker import Divisible, Order, Worker
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.interrupt import on_interrupt
from opcli.storage.files import Files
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


def _absolute(item: Item) -> Item:
    location = item.input and item.input._replace(path=item.input.path.absolute())
    return item._replace(input=location, output=item.output and item.output.absolute())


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


class _ClusterFailed(BaseException):
    """A failure that ends the batch, and not only one item of it."""


class _Dealer:
    """Orders are known by their numbers."""

    def __init__(self, client: Any, request: Request, files: Files, progress: Callable[[], None]) -> None:
        self.client = client
        self.request = request
        self.files = files
        self.progress = progress
        self.orders: list[Order] = []
        self.answers: dict[int, Any] = {}
        self.waiting: deque[int] = deque()
        self.deaths: Counter[int] = Counter()
        self.seen: dict[str, Any] = {}
        self.workers: dict[str, Any] = {}
        """For each address, the future of its `Worker`."""
        self.running: dict[str, tuple[int, Any]] = {}
        self.unfit: dict[str, str] = {}
        self.looked = 0.0
        self.last_alive = time.monotonic()

    def _submit(self, address: str, *call: Any) -> Any:
        return self.client.submit(*call, workers=[address], pure=False)

    def _died(self, number: int) -> None:
        """Its order goes to the back of the queue, so that the healthy ones get their workers first."""
        self.deaths[number] += 1
        if self.deaths[number] < MOST_DEATHS:
            return self.waiting.append(number)
        problem = InputError(f"{MOST_DEATHS} workers died while they ran it, perhaps for want of memory")
        self.answers[number] = refused(self.request, self.orders[number].item.input, problem)

    def _look_at_workers(self) -> None:
        alive = set(self.client.nthreads()) - set(self.unfit)
        self.looked = time.monotonic()
        for address in self.workers.keys() - alive:
            if address in self.running:
                number, future = self.running.pop(address)
                future.cancel()
                self._died(number)
            del self.workers[address]
        for address in sorted(alive - self.workers.keys()):
            _check_link(self.request, address)
            self.workers[address] = self._submit(address, pickle.loads, pickle.dumps(Worker(VERSION, os.getcwd())))
        if alive:
            self.last_alive = self.looked
        elif self.unfit:
            reason = next(iter(self.unfit.values()))
            raise InputError(f"no Dask worker can run opcli ({reason}). Install it on the workers")
        elif self.looked - self.last_alive > PATIENCE:
            raise InputError(f"the Dask cluster has had no worker for {PATIENCE} s")

    def _collect(self, address: str) -> None:
        from distributed import KilledWorker

        number, future = self.running.pop(address)
        try:
            self.answers[number], seen = pickle.loads(future.result())
            self.seen = seen | self.seen
            return
        except KilledWorker:
            self._died(number)
        except ImportError as error:
            self.unfit[address] = str(error)
            self.waiting.appendleft(number)
        self.looked = 0

    def _step(self) -> None:
        import distributed

        if time.monotonic() - self.looked > POLL:
            self._look_at_workers()
        # An input is cut if its parts keep more workers busy than whole inputs would.
        inputs = sum(order.part is None for order in self.orders[: len(self.workers)])
        least_parts = 2 * inputs if len(self.workers) > 1 else 0
        for address in self.workers.keys() - self.running.keys():
            if self.waiting:
                number = self.waiting.popleft()
                message = pickle.dumps((self.orders[number]._replace(least_parts=least_parts), self.seen))
                self.running[address] = number, self._submit(address, operator.call, self.workers[address], message)
        if not self.running:
            return time.sleep(POLL / 10)
        with contextlib.suppress(TimeoutError):
            distributed.wait([future for _, future in self.running.values()], POLL, "FIRST_COMPLETED")
        for address in [address for address, (_, future) in self.running.items() if future.done()]:
            self._collect(address)

    def deal(self, orders: list[Order]) -> range:
        """Put orders at the front of the queue."""
        numbers = range(len(self.orders), len(self.orders) + len(orders))
        self.orders += orders
        self.waiting.extendleft(reversed(numbers))
        return numbers

    def answer(self, number: int) -> Any:
        try:
            while number not in self.answers:
                self._step()
                self.progress()
        except InputError as error:
            raise _ClusterFailed(error) from error
        except (Exception, CancelledError) as error:
            raise _ClusterFailed(f"the Dask scheduler was lost, or failed ({type(error).__name__})") from error
        return self.answers.pop(number)

    def _run_parts(self, request: Request, item: Item, orders: list[parts.PartOrder]) -> list[Any]:
        """Each part's answer. If several are refused, the first one's refusal is raised."""
        numbers = self.deal([Order(request, item, order) for order in orders])
        answers = []
        for number in numbers:
            answers.append(answer := self.answer(number))
            if isinstance(answer, Report):
                self.waiting = deque(each for each in self.waiting if each not in numbers)
                raise InputError(answer.error or "")
        return answers

    def report(self, number: int) -> Report:
        if not isinstance(answer := self.answer(number), Divisible):
            return answer
        request = replace(self.request, memory=answer.args[0])
        item = self.orders[number].item
        self.files.seen |= self.seen
        compute = partial(parts.share, len(self.workers), partial(self._run_parts, request, item))
        return attempt(request, item, self.files, compute)


def run_on_cluster(
    request: Request, schedule: Schedule, workers: int | None, address: str | None, progress: Callable[[float], None]
) -> Generator[Report, None, None]:
    """The reports, in the order of the items. If the cluster fails, those that are left are refused with the cause."""
    if workers:
        request = replace(request, threads=max(request.thread_count // workers, 1))
    _check_link(request, address or "localhost")
    with contextlib.ExitStack() as stack:
        stack.callback(schedule.sweep)  # what a killed worker left
        stack.enter_context(on_interrupt(schedule.sweep))
        client = stack.enter_context(_client(workers, address))
        stack.enter_context(client.as_current())
        dealer = _Dealer(client, request, stack.enter_context(Files(os.getcwd())), lambda: progress(number))
        dealer.deal([Order(request, _absolute(item)) for item in schedule.items])
        failure = None
        for number, item in enumerate(schedule.items):
            try:
                report = dealer.answers.get(number) if failure else dealer.report(number)
            except _ClusterFailed as error:
                failure = InputError(f"{error}. With --resume, the same command goes on from here")
                report = None
            if not isinstance(report, Report):
                report = refused(request, None, failure or InputError())
            report.input = str(item.input) if item.input else None
            report.output = report.output and str(item.output)
            yield report
