"""Clean-ups that must happen even when a signal ends the process from its handler.

The command line imports this before it has set NumPy's environment, so it must not import NumPy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_pending: list[Callable[[], object]] = []


@contextmanager
def on_interrupt(cleanup: Callable[[], object]) -> Iterator[None]:
    _pending.append(cleanup)
    try:
        yield
    finally:
        _pending.remove(cleanup)


def clean_up() -> None:
    for cleanup in reversed(_pending.copy()):
        with suppress(Exception):
            cleanup()
