"""A file that appears whole or not at all."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opcli.errors import InputError
from opcli.interrupt import on_interrupt

UNFINISHED = ".opcli-{}.part"


def sweep(folder: Path) -> None:
    """Delete what killed runs left behind. A living run holds a lock on its file."""
    for path in folder.glob(UNFINISHED.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _create(path: Path) -> int:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
            fcntl.flock(fd, fcntl.LOCK_EX)
        if os.fstat(fd).st_nlink:  # else a sweep came between the two calls
            return fd
        os.close(fd)


class Unfinished(NamedTuple):
    """A file under its temporary name."""

    path: Path
    fd: int


@contextlib.contextmanager
def unfinished(folder: Path) -> Iterator[Unfinished]:
    """A new file that is deleted at the end, unless it has been renamed."""
    path = folder / UNFINISHED.format(os.urandom(8).hex())
    with on_interrupt(path.unlink), contextlib.ExitStack() as stack:
        fd = _create(path)
        stack.callback(os.close, fd)
        stack.callback(path.unlink, missing_ok=True)
        yield Unfinished(path, fd)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Unfinished]:
    """A file to write to. If the block ends well, it takes the name `path`, and the mode of a file that had it."""
    target = Path(os.path.realpath(path))
    try:
        with unfinished(target.parent) as file:
            mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
            if mode is not None:
                file.path.chmod(mode | stat.S_IWUSR)  # workers open it again
            yield file
            if mode is not None:
                file.path.chmod(mode)
            os.close(os.dup(file.fd))  # a network file system reports a failed write on close
            file.path.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}") from error


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as file, os.fdopen(file.fd, "wb", closefd=False) as stream:
        stream.write(data)
