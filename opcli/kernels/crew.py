"""Threads that share a kernel's items without leaving compiled code.

The caller leads. It gives each thread, itself too, a seat with an equal share of the items. A thread takes shrinking
ranges from its own seat, and then from the others'. So the leader never waits for a thread that has not begun, and
on a busy machine it does the work alone. A thread with nothing to do spins briefly, and then sleeps.
"""

import contextlib
import ctypes
import os
import threading
from typing import Any, NamedTuple

from opcli.host import INT64, buffers
from opcli.host.threads import MAX_THREADS
from opcli.kernels import native
from opcli.kernels.primitives import (
    Matrix,
    acquire,
    atomic_add,
    atomic_read,
    compare_and_swap,
    nanoseconds,
    release,
    run_parcel,
    yield_core,
)
from opcli.kernels.signature import DONE, PARCEL_BYTES, Kernel

# In bytes that a kernel moves, or would move in the time that it takes:
LEAST_RANGE = 256 << 10
LEAST_SHARE = 128 << 10  # what makes it worth while for one more thread, if that is awake
LEAST_JOB = 512 << 10  # a smaller one is done before its data has moved to another core
LEAST_WAKING = 2 << 20  # a smaller job wakes sleeping threads only if it follows closely on another
MOST_SHARE = 256 << 20  # what a thread does before the leader looks for Ctrl-C

EAGER = 20_000  # nanoseconds for which a waiting thread keeps its core
SPIN = 200_000  # nanoseconds until it sleeps. Meanwhile any other thread may have its core.
WORDS = 16  # in a seat: two cache lines, which processors fetch together

# A seat holds the items from NEXT + SHIFT to END + SHIFT. NEXT and END only ever rise, from job to job too. So a
# thread that moves NEXT on knows that what it has read since END belongs to a job that is still running.
NEXT, END, SHIFT, THREADS, GRAIN, ASLEEP, LOCK = range(7)
# The job's items that are not done, its first bad item, and the time at which the last job ended.
LEFT, FAULT, ENDED = range(3)


class Board(NamedTuple):
    seats: Matrix
    """[MAX_THREADS, WORDS]. The leader's is the first."""
    job: Matrix
    parcel: Matrix
    """The kernel and its arguments."""


def _wake(seats: Matrix, seat: int) -> None:
    if atomic_read(seats, seat, ASLEEP) and compare_and_swap(seats, seat, ASLEEP, 1, 0):
        release(seats[seat, LOCK])


def _wake_next(seats: Matrix, me: int) -> None:
    """Each thread wakes two more, so that a large crew is up in a few steps."""
    for seat in range(2 * me + 1, min(2 * me + 3, atomic_read(seats, me, THREADS))):
        _wake(seats, seat)


def _can_go_on(board: Board, me: int) -> bool:
    if me == 0:
        return atomic_read(board.job, 0, LEFT) == 0
    return atomic_read(board.seats, me, NEXT) < atomic_read(board.seats, me, END)


def _wait(board: Board, me: int) -> None:
    """The leader waits for the end of its job, and the others for a job."""
    seats = board.seats
    began = nanoseconds()
    while not _can_go_on(board, me):
        waited = nanoseconds() - began
        if waited > SPIN:
            atomic_add(seats, me, ASLEEP, 1)
            # Whoever clears ASLEEP releases the lock, unless it is the sleeper itself.
            if not (_can_go_on(board, me) and compare_and_swap(seats, me, ASLEEP, 1, 0)):
                acquire(seats[me, LOCK])
            began = nanoseconds()
        elif waited > EAGER:
            yield_core()


def _note(job: Matrix, fault: int) -> None:
    while fault != DONE:
        known = atomic_read(job, 0, FAULT)
        if (known != DONE and known <= fault) or compare_and_swap(job, 0, FAULT, known, fault):
            return


def _work(board: Board, me: int) -> None:
    seats = board.seats
    threads = atomic_read(seats, me, THREADS)
    done = 0
    for step in range(threads):
        seat = (me + step) % threads
        while True:
            end = atomic_read(seats, seat, END)
            at = atomic_read(seats, seat, NEXT)
            if at >= end or me >= atomic_read(seats, seat, THREADS):
                break
            size = min(max((end - at) >> 1, atomic_read(seats, seat, GRAIN)), end - at)
            if compare_and_swap(seats, seat, NEXT, at, at + size):
                start = at + seats[seat, SHIFT]
                _note(board.job, run_parcel(board.parcel, start, start + size))
                done += size
    if done and atomic_add(board.job, 0, LEFT, -done) == done:
        _wake(seats, 0)


def serve(me: int, board: Board) -> None:
    while True:
        _wait(board, me)
        _wake_next(board.seats, me)
        _work(board, me)


def lead(start: int, stop: int, board: Board, most_threads: int, item_bytes: float) -> int:
    seats, job, _ = board
    threads = max(min(most_threads, stop - start, int((stop - start) * item_bytes / LEAST_SHARE)), 1)
    job[0, FAULT] = DONE
    job[0, LEFT] = stop - start
    first = start
    for seat in range(threads):
        size = (stop - first) // (threads - seat)
        seats[seat, SHIFT] = first - seats[seat, END]
        seats[seat, THREADS] = threads
        seats[seat, GRAIN] = max(int(LEAST_RANGE / item_bytes), 1)
        atomic_add(seats, seat, END, size)
        first += size
    if (stop - start) * item_bytes >= LEAST_WAKING or nanoseconds() - job[0, ENDED] < SPIN:
        _wake_next(seats, 0)
    _work(board, 0)
    _wait(board, 0)
    job[0, ENDED] = nanoseconds()
    return job[0, FAULT]


def _held_lock() -> int:
    """One of CPython's own locks, which are portable and need no GIL."""
    api = ctypes.pythonapi
    if not (lock := ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))()):
        raise MemoryError("cannot allocate a lock")
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", api))(lock, 1)
    return lock


class Crew:
    """One caller at a time leads it. Its threads live as long as the process."""

    def __init__(self) -> None:
        rows = (MAX_THREADS, 1, PARCEL_BYTES // (8 * WORDS))
        self.board = Board(*(buffers.aligned((count, WORDS), INT64) for count in rows))
        self.parcel = self.board.parcel.ctypes.data
        self.board.seats[0, LOCK] = _held_lock()
        self.size = 1
        native.call(serve, 0, 0, (self.board,))  # loads it, so that no new thread has to

    def grow(self, size: int) -> None:
        """If the system allows no further thread, the others take the work from its seat."""
        with contextlib.suppress(RuntimeError):
            while self.size < size:
                seat = self.size
                self.board.seats[seat, LOCK] = _held_lock()
                self.size += 1
                threading.Thread(target=self._serve, args=(seat,), name="opcli", daemon=True).start()

    def _serve(self, seat: int) -> None:
        native.call(serve, seat, seat + 1, (self.board,), release_gil=True)


_idle: list[Crew] = []
os.register_at_fork(after_in_child=_idle.clear)


def share(kernel: Kernel, items: int, item_bytes: float, args: tuple[Any, ...], lanes: int, threads: int) -> int:
    """As `native.call` for all the items, on up to so many threads. The bad item that it returns is the first."""
    try:
        crew = _idle.pop()
    except IndexError:
        crew = Crew()
    try:
        if crew.size < threads:
            crew.grow(min(threads, items, int(items * item_bytes / LEAST_SHARE)))
        native.call(kernel, 0, 0, args, lanes, parcel=crew.parcel)
        job = crew.board, threads, float(item_bytes)
        step = threads * (int(MOST_SHARE / item_bytes) or 1)
        start = 0
        while True:
            stop = start + step if start + step < items else items
            fault = native.call(lead, start, stop, job, release_gil=True)
            if fault != DONE or stop == items:
                return fault
            start = stop
    finally:
        _idle.append(crew)
