"""Large arrays whose memory is used again once nothing refers to them.

The system clears every fresh page, which costs more than most kernels here take to fill it. Idle memory is
marked as free for the system to take back, is capped, and beyond KEPT gives way to a request that it cannot serve.
"""

import contextlib
import mmap
import weakref
from math import prod
from typing import Any

import numpy as np

from opcli.host import Array, Shape

LEAST = 2 << 20  # bytes; malloc hands the pages of larger arrays back, and must then fault them in again
KEPT = 32 << 20  # bytes; up to this size malloc too keeps pages without telling the system
MOST_IDLE = 1 << 30  # bytes
MOST_BUFFERS = 32  # that are idle
HUGE_PAGE = 2 << 20

_idle: list[mmap.mmap] = []  # oldest first. Each list operation is atomic, so finalisers need no lock.


def _advise(pages: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(getattr(mmap, advice))


def _idle_bytes() -> int:
    return sum(map(len, _idle.copy()))


def _evict(size: int) -> None:
    while size > 0:
        try:
            size -= len(_idle.pop(0))
        except IndexError:
            return


def _give_back(pages: mmap.mmap) -> None:
    if len(pages) <= MOST_IDLE:
        if len(pages) > KEPT:
            _advise(pages, "MADV_FREE")
        _idle.append(pages)
        del _idle[:-MOST_BUFFERS]
        _evict(_idle_bytes() - MOST_IDLE)


def _take(size: int) -> tuple[mmap.mmap, bool]:
    for pages in sorted(_idle.copy(), key=len):
        if size <= len(pages) <= size * 1.25:
            try:
                _idle.remove(pages)
            except ValueError:  # another thread was quicker
                continue
            return pages, False
    _evict(min(size, _idle_bytes() - KEPT))  # what is left serves a loop whose steps need several sizes
    return _fresh(size, huge=True), True


def _fresh(size: int, huge: bool) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    _advise(pages, "MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE")
    return pages


def _rounded_up(size: int) -> int:
    return size + -size % (HUGE_PAGE if size >= 2 * HUGE_PAGE else LEAST // 4)


def aligned(shape: Shape, dtype: Any) -> Array:
    """Zeros that begin a cache line, which NumPy's do not."""
    room = np.zeros(prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)


def zeros(shape: Shape, dtype: Any, seldom_touched: bool = False) -> Array:
    """Fresh pages are zeros already, and only those that are touched take memory."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size < 2 * HUGE_PAGE:
        return np.zeros(shape, dtype) if size < 1 << 18 else aligned(shape, dtype)
    return np.ndarray(shape, dtype, _fresh(_rounded_up(size), huge=not seldom_touched))


def recycled(shape: Shape, dtype: Any) -> tuple[Array, bool]:
    """An array of at least LEAST bytes, and whether it is fresh, and so holds zeros."""
    size = prod(shape) * np.dtype(dtype).itemsize
    pages, is_fresh = _take(_rounded_up(size))
    array = np.ndarray(shape, dtype, pages)  # NumPy makes this array the base of every view of it
    weakref.finalize(array, _give_back, pages).atexit = False
    return array, is_fresh


def empty(shape: Shape, dtype: Any) -> Array:
    if (count := prod(shape)) * 8 < LEAST or count * np.dtype(dtype).itemsize < LEAST:
        return np.empty(shape, dtype)
    return recycled(shape, dtype)[0]
