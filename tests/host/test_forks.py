"""A child that is forked while another thread is inside opcli can use opcli."""

import gc
import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import opcli
from opcli.host.forks import cached_property
from opcli.storage.remote_file import collector_paused

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def holds_in_a_child(condition):
    if not (pid := os.fork()):
        try:
            signal.alarm(10)
            os._exit(not condition())
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


@contextmanager
def beside(work):
    """`work(pause)` runs on a thread. The block begins when it calls `pause`, which says whether to go on."""
    paused, done = threading.Event(), threading.Event()

    def pause(seconds=None):
        paused.set()
        return not done.wait(seconds)

    thread = threading.Thread(target=work, args=(pause,))
    thread.start()
    paused.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_while_another_thread_multiplies():
    def is_right():
        tensors = {"X": np.ones((4, 8), "f4"), "W": np.ones((9, 8), "f4"), "Label": np.arange(4)}
        return np.allclose(opcli.run("linear-cross-entropy", tensors)["Loss"], np.log(9))

    def multiply(pause):
        while is_right() and pause(0):
            pass

    with beside(multiply):
        assert all(holds_in_a_child(is_right) for _ in range(20))


def test_another_threads_setting_is_undone():
    def read(pause):
        with collector_paused:
            pause()

    with beside(read):
        assert not gc.isenabled() and holds_in_a_child(gc.isenabled)
    assert gc.isenabled()


def test_while_another_thread_computes_a_cached_property():
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @cached_property
        def value(self):
            return self.compute()

    with beside(lambda pause: Lazy(pause).value):
        assert holds_in_a_child(lambda: Lazy(lambda: True).value)
