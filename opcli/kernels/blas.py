"""NumPy's BLAS on one thread at a time, so that opcli's own threads share the work and the bits do not vary."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_users: list[Any] = []  # the setting is the process's, so the last user restores what the first one found


@contextmanager
def single_threaded() -> Iterator[None]:
    with _lock:
        _users.append(_users[0] if _users else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            limit = _users.pop()
            if not _users:
                limit.restore_original_limits()
