"""Locks, settings and cached attributes that a forked child can use.

A child has only the thread that forked it, so a lock that another thread held at that moment is never released.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def process_lock() -> "threading.RLock":
    """A lock that lives as long as the process. A fork waits until no other thread holds it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class ProcessSetting:
    """A change to the whole process that holds while any thread is inside `with`."""

    def __init__(self, apply: Callable[[], Callable[[], object]]) -> None:
        """`apply` makes the change, and returns the function that undoes it."""
        self._apply = apply
        self._lock = process_lock()
        self._users = 0
        os.register_at_fork(after_in_child=self._forget_users)

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo = self._apply()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo()

    def _forget_users(self) -> None:
        if self._users:
            self._users = 0
            self._undo()


class cached_property(Generic[T]):
    """As `functools.cached_property`, which in Python 3.11 holds one lock for all instances while it computes."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
