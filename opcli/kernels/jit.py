"""The two decorators of CPU code.

Neither allows allocation: a kernel fills the buffers that it is given. Neither uses `fastmath`, so NaN and
infinities behave, and sums keep the order in which they are written.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core.compiler_lock import global_compiler_lock

from opcli.kernels.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}

# A child that is forked while another thread compiles would wait for that lock for ever.
os.register_at_fork(
    before=global_compiler_lock._lock.acquire,
    after_in_parent=global_compiler_lock._lock.release,
    after_in_child=global_compiler_lock._lock.release,
)


def kernel(function: F) -> F:
    """A serial loop `function(start, stop, ...)` that the thread pool runs over ranges.

    A kernel that meets bad input returns that item's number, and otherwise -1 or nothing.
    """
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def helper(function: F) -> F:
    """A function that kernels call, and that is inlined into them."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
