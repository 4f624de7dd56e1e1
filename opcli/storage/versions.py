"""The version of a file that a run reads, and the check that it is still that one."""

import os
import weakref
from pathlib import Path

from opcli.errors import InputError


def _state(status: os.stat_result) -> tuple[int, ...]:
    """The time of the last change of status tells of a write whose own time was set back, as by `cp -p`."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Version:
    """With a descriptor, which it takes over, the file may be replaced: reads go on from the one that was opened."""

    def __init__(self, path: Path, fd: int | None = None) -> None:
        self.path = path
        self.fd = fd
        if fd is not None:
            weakref.finalize(self, os.close, fd)
        self.state = _state(os.stat(path if fd is None else fd))

    def changed(self) -> InputError:
        return InputError(f"{self.path} changed while it was read. Run again once it is complete")

    def require(self, status: os.stat_result) -> None:
        # Losing its last name is a change of status too, and the only one that a file without a name can have.
        count = 4 if status.st_nlink else 3
        if _state(status)[:count] != self.state[:count]:
            raise self.changed()

    def check(self) -> None:
        try:
            status = os.stat(self.path if self.fd is None else self.fd)
        except OSError as error:
            raise self.changed() from error
        self.require(status)


def opened(path: Path) -> Version:
    return Version(path, os.open(path, os.O_RDONLY))
