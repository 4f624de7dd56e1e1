"""Wall time, split into named phases."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


class Clock:
    """Collects the phases that its thread goes through inside `with`.

    Phases nest, and time counts towards the innermost one, so they never add up to more than the total.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = self._mark = time.perf_counter()
        self._phase = ""

    def __enter__(self) -> "Clock":
        self._outer = getattr(_thread, "clock", None)
        _thread.clock = self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.clock = self._outer

    def switch(self, name: str) -> str:
        """Begin a phase, and return the one that ends."""
        now = time.perf_counter()
        ended = self._phase
        self.seconds[ended] += now - self._mark
        self._mark = now
        self._phase = name
        return ended

    def total(self) -> float:
        return time.perf_counter() - self._started


@contextmanager
def phase(name: str) -> Iterator[None]:
    clock: Clock | None = getattr(_thread, "clock", None)
    outer = clock.switch(name) if clock else ""
    try:
        yield
    finally:
        if clock:
            clock.switch(outer)
