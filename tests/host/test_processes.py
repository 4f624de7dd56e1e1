"""Tasks in forked processes."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from helpers import environment

from opcli.errors import InputError, Option
from opcli.host import processes


def slowly(number):
    time.sleep(0.05)
    return number, os.getpid()


@pytest.mark.parametrize("most", [1, 3])
def test_results_come_in_order_with_progress(most):
    seen = []
    results = processes.results_of([partial(slowly, number) for number in range(12)], most, seen.append)
    assert [number for number, _ in results] == list(range(12))
    assert len({process for _, process in results} - {os.getpid()}) == (most if most > 1 else 0)
    assert seen == sorted(seen) and seen[0] < seen[-1] == 12


def test_the_first_error_is_raised_in_its_own_words():
    def refuse(name, seconds):
        time.sleep(seconds)
        raise InputError("give ", Option(name, True))

    with pytest.raises(InputError) as raised:
        processes.results_of([partial(refuse, "first", 0.3), partial(refuse, "second", 0)], 2, lambda done: None)
    assert raised.value.for_command_line() == "give --first"


@pytest.mark.parametrize(("how", "send"), [(signal.SIGINT, os.killpg), (signal.SIGKILL, os.kill)])
def test_no_process_outlives_its_parent(how, send):
    script = """
import os, signal, time
from opcli.cli import signals
from opcli.host import processes
signal.signal(signal.SIGINT, signal.SIG_DFL)
signals.install()
processes.results_of([lambda: (os.write(1, b"begun\\n"), time.sleep(600))] * 3, 3, lambda done: None)"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    parent = subprocess.Popen([sys.executable, "-c", script], env=environment(), start_new_session=True, **pipes)
    assert [parent.stdout.readline() for _ in range(3)] == ["begun\n"] * 3
    send(parent.pid, how)
    _, said = parent.communicate(timeout=60)  # the pipes close only when every child has ended
    assert said == ("opcli: interrupted\n" if how == signal.SIGINT else "")
