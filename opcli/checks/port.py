"""Runs a port as a child process, which never outlives opcli."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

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


class Failed(Exception):
    """The port gave no result."""

    def __init__(self, status: str, detail: str, stderr: str = "") -> None:
        super().__init__(detail)
        self.status = status
        self.stderr = stderr


class Port:
    def __init__(self, command: Sequence[str], timeout: float) -> None:
        for field in ("{input}", "{output}"):
            if not any(field in word for word in command):
                raise InputError(f"the command needs {field}, as in: opcli verify OP -- ./port {{input}} {{output}}")
        self.command = command
        self.timeout = timeout

    def __enter__(self) -> "Port":
        self.folder = Path(tempfile.mkdtemp(prefix="opcli-"))
        janitor = [sys.executable, "-I", "-S", "-c", JANITOR, str(self.folder)]
        quiet = subprocess.DEVNULL
        self._janitor = subprocess.Popen(
            janitor, 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        assert self._janitor.stdin
        self._janitor.stdin.close()
        self._janitor.wait()

    def _tell(self, group: int) -> None:
        assert self._janitor.stdin
        with contextlib.suppress(ValueError):  # it has been closed
            self._janitor.stdin.write(b"%d\n" % group)

    def run(self, source: Path, direction: str) -> Path:
        """The file that the port wrote for this input."""
        output = source.with_name("output.h5")
        words = list(self.command)
        for field, value in (("{direction}", direction), ("{input}", source), ("{output}", output)):
            words = [word.replace(field, str(value)) for word in words]
        with open(source.with_name("stderr"), "w+b") as errors:
            try:
                child = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors, start_new_session=True
                )
            except OSError as error:
                raise InputError(f"{words[0]} cannot be started: {error.strerror}") from error
            self._tell(child.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(self.timeout)
            status = child.returncode
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            self._tell(child.pid)
            child.wait()
            errors.seek(max(os.fstat(errors.fileno()).st_size - 4000, 0))
            tail = "\n".join(errors.read().decode(errors="replace").splitlines()[-LAST_LINES:])
        if status is None:
            raise Failed("timed out", f"it gave no answer in {self.timeout:g} s", tail)
        if status:
            raise Failed(
                "crashed",
                f"it ended with status {status}" if status > 0 else f"it was ended: {signal.strsignal(-status)}",
                tail,
            )
        for path in (output, *sorted(source.parent.glob("output.*"))):  # np.savez adds an extension of its own
            if path.exists():
                return path
        raise Failed("no output", "it wrote nothing to {output}", tail)
