"""Reading ahead and writing behind, each on a thread of its own."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from opcli.host import threads


class Background:
    """Runs one call at a time, behind the caller's back if `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._running: Future[Any] | None = None
        self._deferred: Callable[[], Any] | None = None

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, *error: object) -> None:
        if self._running and not self._running.cancel():
            wait([self._running])  # it must not outlive the files that it uses

    def start(self, call: Callable[[], Any]) -> None:
        if self._enabled:
            self._running = threads.pool().submit(call)
        else:
            self._deferred = call

    def result(self) -> Any:
        """Of the call that was started last, if any is outstanding."""
        result = self._running.result() if self._running else self._deferred() if self._deferred else None
        self._running = self._deferred = None
        return result


def ahead(items: Iterator[Any], background: Background) -> Iterator[Any]:
    """Each item, while the next one is made."""
    background.start(lambda: next(items, None))
    while (item := background.result()) is not None:
        background.start(lambda: next(items, None))
        yield item
        del item
