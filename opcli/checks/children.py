"""Child processes that never outlive opcli."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from opcli.errors import InputError

LAST_LINES = 8
JANITOR = """
import contextlib, os, shutil, signal, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
"""It hears of each process group at its start and its end. Its pipe closes however opcli ends, SIGKILL included."""


def last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-LAST_LINES:])


def tail(file: IO[bytes]) -> str:
    size = os.fstat(file.fileno()).st_size
    return last_lines(os.pread(file.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace"))


def ending(status: int) -> str:
    return f"it ended with status {status}" if status >= 0 else f"it was ended: {signal.strsignal(-status)}"


class Children:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="opcli-"))
        """It is removed with them."""
        janitor = [sys.executable, "-I", "-S", "-c", JANITOR, str(self.folder)]
        quiet = subprocess.DEVNULL
        self._janitor = subprocess.Popen(
            janitor, 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )

    def close(self) -> None:
        assert self._janitor.stdin
        self._janitor.stdin.close()
        self._janitor.wait()

    def _tell(self, group: int) -> None:
        assert self._janitor.stdin
        with contextlib.suppress(ValueError):  # it has been closed
            self._janitor.stdin.write(b"%d\n" % group)

    def start(self, words: Sequence[str], stderr: IO[bytes], **options: Any) -> "subprocess.Popen[bytes]":
        quiet = subprocess.DEVNULL
        try:
            child = subprocess.Popen(words, stdin=quiet, stdout=quiet, stderr=stderr, start_new_session=True, **options)
        except OSError as error:
            raise InputError(f"{words[0]} cannot be started: {error.strerror}") from error
        self._tell(child.pid)
        return child

    def end(self, child: "subprocess.Popen[bytes]") -> None:
        """With all that it has started."""
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        self._tell(child.pid)
        child.wait()
