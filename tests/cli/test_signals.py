"""A run that is stopped ends at once, and leaves nothing."""

import os
import signal
import subprocess
import sys
import time

import h5py
import pytest
from helpers import POOL, environment, finish, folder, run, save, spawn

pytestmark = pytest.mark.usefixtures("here")


def test_the_handlers_are_there_before_numpy_is_imported():
    script = "import sys; from opcli.cli import signals; signals.install(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], env=environment()).returncode == 0


def test_a_signal_ends_a_library_that_never_returns():
    script = """
from opcli.cli import signals; import ctypes; signals.install(); print(flush=True)
libc = ctypes.PyDLL(None); lock = ctypes.c_int(0); libc.pthread_spin_init(ctypes.byref(lock), 0)
for _ in range(2): libc.pthread_spin_lock(ctypes.byref(lock))"""
    process = subprocess.Popen(
        [sys.executable, "-c", script], env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    process.stdout.readline(), time.sleep(0.2), process.send_signal(signal.SIGTERM)
    assert "interrupted" in finish(process, 130).err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run(how):
    run("sequence-pool", save("small.h5", POOL))
    with h5py.File(save("in.h5", {"lod": [0, 2**29]}), "r+") as file:
        file.create_dataset("X", (2**29, 64), "f4")  # 137 GB of fill values
    before = folder()
    process = spawn(
        "run", "sequence-pool", "in.h5", "-o", "out.h5", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while process.poll() is None and len(os.listdir()) == len(before):
        time.sleep(0.01)
    time.sleep(0.2)
    process.send_signal(how)
    finish(process, -how if how == signal.SIGKILL else 130)
    assert folder().items() >= before.items() and len(os.listdir()) == len(before) + (how == signal.SIGKILL)
    run("sequence-pool", "small.h5")
    assert sorted(os.listdir()) == sorted(before)
