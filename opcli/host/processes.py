"""Forked processes, for work that holds the GIL, as compiling does."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from typing import Any, TypeVar

from opcli.host import memory

T = TypeVar("T")

PROCESS_BYTES = 400 << 20  # about what one takes that has loaded Numba
POLL = 0.1  # seconds between two reports of progress

_inherited: list[Callable[[], Any]] = []


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _begin(tasks: Sequence[Callable[[], Any]]) -> None:
    """A terminal signals the whole group. Only the parent answers, and a child ends when it does."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _inherited[:] = tasks


def _call(number: int) -> Any:
    return _inherited[number]()


def results_of(tasks: Sequence[Callable[[], T]], most: int, progress: Callable[[float], None]) -> list[T]:
    """What each task returns, from up to `most` processes. `progress` is told how many are done.

    The first error in the order of the tasks is raised.
    """
    count = min(most, len(tasks), memory.available() // PROCESS_BYTES)
    if count < 2:
        results = []
        for task in tasks:
            results.append(task())
            progress(len(results))
        return results
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (tasks,))
    try:
        futures = [pool.submit(_call, number) for number in range(len(tasks))]
        while True:
            done, waiting = wait(futures, POLL, FIRST_EXCEPTION)
            progress(len(done))
            if not waiting or any(future.exception() for future in done):
                return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
