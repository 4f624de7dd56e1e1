"""What opcli changes inside numba-cuda, whose version pyproject.toml caps."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from numba.cuda import dispatcher

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 cannot compile without this alias, which NumPy 2.5 drops


@contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """numba-cuda asks the current card what to compile a called function for, and opcli does not tell it of cards."""
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original
