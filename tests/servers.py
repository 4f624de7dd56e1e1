"""Servers that the tests start on loopback, and stop again."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest


def free_port():
    """A port that refuses connections until a server with SO_REUSEADDR listens on it.

    A socket stays bound to it, so that the system gives it to no other caller or process.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]


def program(name):
    found = shutil.which(name)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
    return found


def wait_until(ready, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return ready()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def running(command, **options):
    """Start `command(port)`, and yield the port once it answers."""
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command(port))), start_new_session=True, **quiet, **options) as server:
        try:
            wait_until(lambda: server.poll() is not None or socket.create_connection(("127.0.0.1", port), 1).close())
            assert server.poll() is None, f"{server.args} has ended"
            yield port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
