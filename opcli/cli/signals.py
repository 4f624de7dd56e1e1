"""Ending cleanly on a signal, also from inside a library that never returns to Python."""

import contextlib
import ctypes
import fcntl
import os
import signal
from typing import NoReturn

from opcli.cli import REFUSED
from opcli.interrupt import clean_up

INTERRUPTED = 130
STOPPERS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def _end(message: bytes, status: int) -> NoReturn:
    """Here and now. A KeyboardInterrupt can be swallowed by LLVM's callbacks, or wait for a slow thread."""
    try:
        clean_up()
        os.write(2, b"opcli: " + message + b"\n")
    finally:
        os._exit(status)


def _interrupt(number: int, frame: object) -> None:
    signal.alarm(0)
    for stopper in STOPPERS:
        signal.signal(stopper, signal.SIG_IGN)
    _end(b"interrupted", INTERRUPTED)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _at_once(number: int) -> None:
    """Python's own handlers wait for C code to return. This one does not."""
    if number == signal.SIGBUS:
        _end(b"an input was cut short, or its disk failed, while it was read. Run again once it is complete", REFUSED)
    _end(b"interrupted", INTERRUPTED)


def install() -> None:
    for number in STOPPERS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGBUS, _at_once)
    # HDF5 can spin for ever on a damaged file, and holds the GIL meanwhile. So every signal also starts a timer,
    # without any Python: its byte in the wake-up pipe raises SIGQUIT, whose handler is alarm(), called with 3.
    with contextlib.suppress(AttributeError, OSError):  # F_SETSIG is Linux's
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGQUIT)
        fcntl.fcntl(reader, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(reader, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        libc.signal(signal.SIGQUIT, libc.alarm)
        libc.signal(signal.SIGALRM, _at_once)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
