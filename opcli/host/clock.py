"""Wall time, split into named phases."""

import time
from collections import defaultdict


class Clock:
    """Phases nest, and time counts towards the innermost one, so they never add up to more than the total."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = self._mark = time.perf_counter()
        self._phases: list[str] = []

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._phases:
            self.seconds[self._phases[-1]] += now - self._mark
        self._mark = now

    def phase(self, name: str) -> "Clock":
        """For `with`."""
        self._charge()
        self._phases.append(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._charge()
        self._phases.pop()

    def total(self) -> float:
        return time.perf_counter() - self._started
