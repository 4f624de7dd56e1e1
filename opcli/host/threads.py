"""The process's thread pool. Kernels and inflation release the GIL, so plain threads scale."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
MAX_THREADS = 1024

_pool = ThreadPoolExecutor(MAX_THREADS, "opcli")  # starts threads only as they are needed


def _forget_threads() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, "opcli")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def pool() -> ThreadPoolExecutor:
    return _pool


@cache
def _quota() -> float:
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return math.inf


def usable_cores() -> int:
    """The cores that this process may use: its affinity, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, _quota(), MAX_THREADS))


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

    helpers = [_pool.submit(drain) for _ in range(min(threads, len(queue)) - 1)]
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def each(tasks: Iterable[T], action: Callable[[T], object], threads: int) -> None:
    """Call `action` on every task, on up to `threads` threads."""

    def worker(mine: Iterator[T]) -> None:
        for task in mine:
            action(task)

    share(tasks, worker, threads)
