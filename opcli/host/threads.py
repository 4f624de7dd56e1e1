"""Threads for calls that release the GIL: reads, inflation and matrix products. Kernels have `kernels/crew.py`."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
MAX_THREADS = 1024

_idle: list["SimpleQueue[Task]"] = []  # the inbox of each thread that has nothing to do
os.register_at_fork(after_in_child=_idle.clear)


class Task:
    """A call that a thread of the pool makes. If none has begun it by then, whoever asks for its result does."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._outcome: list[Any] = []
        self._claim = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> "Task":
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            with contextlib.suppress(RuntimeError):  # if the system allows no further thread, the work has fewer
                threading.Thread(target=self._serve, args=(inbox,), name="opcli", daemon=True).start()
        inbox.put(self)
        return self

    @staticmethod
    def _serve(inbox: "SimpleQueue[Task]") -> None:
        while True:
            task = inbox.get()
            if claimed := task._claim.acquire(blocking=False):
                task._run()
            _idle.append(inbox)
            if claimed:
                task._running.release()
            del task  # with the arrays that it refers to

    def _run(self) -> None:
        try:
            self._outcome += self._call(), None
        except BaseException as error:
            self._outcome += None, error
        del self._call

    def settle(self) -> None:
        """Cancel it if it has not begun, and else wait for it."""
        if self._claim.acquire(blocking=False):
            del self._call
            self._outcome += None, None
            self._running.release()
        with self._running:
            pass

    def result(self) -> Any:
        if self._claim.acquire(blocking=False):
            self._run()
            self._running.release()
        with self._running:
            value, error = self._outcome
            self._outcome = [None, None]
        if error:
            raise error
        return value


@cache
def _quota() -> float:
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return math.inf


@lru_cache(1)
def _cores_at(second: float) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, _quota(), MAX_THREADS))


def usable_cores() -> int:
    """The cores that this process may use: its affinity, capped by a container's quota. It asks once a second."""
    return _cores_at(time.monotonic() // 1)


def share(tasks: Iterable[T], worker: Callable[[Iterator[T]], None], threads: int) -> None:
    """Let up to `threads` calls of `worker` drain `tasks` between them.

    The caller is one of the workers, so Ctrl-C is noticed between two tasks. After an error no further
    task starts, and the error is raised once the running ones have ended.
    """
    queue = deque(tasks)
    if min(threads, len(queue)) < 2:
        return worker(iter(queue))

    def take() -> Iterator[T]:
        with contextlib.suppress(IndexError):
            while True:
                yield queue.popleft()

    def drain() -> None:
        try:
            worker(take())
        finally:
            queue.clear()

    helpers = [Task(drain).start() for _ in range(min(threads, len(queue)) - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            helper.settle()
    for helper in helpers:
        helper.result()


def each(tasks: Iterable[T], action: Callable[[T], object], threads: int) -> None:
    """Call `action` on every task, on up to `threads` threads."""

    def worker(mine: Iterator[T]) -> None:
        for task in mine:
            action(task)

    share(tasks, worker, threads)
