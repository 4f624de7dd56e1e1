"""A file that appears whole or not at all."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from opcli.errors import InputError
from opcli.host.interrupt import on_interrupt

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


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[int]:
    """A descriptor to write to. If the block ends well, its contents take the name `path`."""
    target = Path(os.path.realpath(path))
    unfinished = target.with_name(UNFINISHED.format(secrets.token_hex(8)))
    try:
        with on_interrupt(unfinished.unlink), contextlib.ExitStack() as stack:
            fd = _create(unfinished)
            stack.callback(os.close, fd)
            stack.callback(unfinished.unlink, missing_ok=True)
            if target.exists():
                shutil.copymode(target, unfinished)
            yield fd
            os.close(os.dup(fd))  # a network file system reports a failed write on close
            unfinished.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}") from error


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as fd, os.fdopen(fd, "wb", closefd=False) as file:
        file.write(data)
