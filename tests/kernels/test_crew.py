"""The threads that share a kernel: every item once, whoever calls and whatever goes wrong."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import environment

from opcli.kernels import Fault, crew, native
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import atomic_add
from opcli.kernels.signature import scratch

LARGE = 1 << 20  # bytes for an item, so that each is worth a range of its own


def visit(i, visits, is_bad):
    atomic_add(visits, i, 0, 1)
    return is_bad[i] != 0


def through_scratch(start, stop, own, out):
    for i in range(start, stop):
        for c in range(own.shape[1]):
            own[0, c] = i
        for c in range(own.shape[1]):
            out[i] += own[0, c]


def visited(items, threads, item_bytes=LARGE):
    visits = np.zeros((items, 1), np.int64)
    Threads(threads).run(visit, items, item_bytes, visits, np.zeros(items, bool))
    return set(visits.ravel().tolist())


def many_jobs(seed):
    rng = np.random.default_rng(seed)
    jobs = zip(rng.integers(1, 3000, 300), rng.integers(1, 9, 300), 2 ** rng.integers(8, 28, 300), strict=True)
    return set().union(*(visited(*map(int, job)) for job in jobs))


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setattr(crew, "_idle", [])


def test_every_item_runs_once():
    assert many_jobs(0) == {1}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_from_several_threads_and_after_a_fork():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(many_jobs, range(4))) == [{1}] * 4
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert processes.map_async(many_jobs, range(2)).get(60) == [{1}] * 2


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_first_bad_item_is_reported(threads, rng):
    for _ in range(50):
        is_bad = rng.random(2000) < 0.003
        is_bad[-1] = True
        with pytest.raises(Fault) as fault:
            Threads(threads).run(visit, 2000, LARGE, np.zeros((2000, 1), np.int64), is_bad)
        assert fault.value.item == is_bad.argmax()


def test_each_range_has_its_own_scratch():
    out = np.zeros(4000, np.int64)
    Threads(4).run(through_scratch, len(out), LARGE, scratch(1, 1000, np.int64), out)
    assert (out == 1000 * np.arange(len(out))).all()
    with pytest.raises(MemoryError):
        Threads(4).run(through_scratch, len(out), LARGE, scratch(1, 2**58, np.int64), out)


def test_idle_threads_go_to_sleep_and_wake_again(fresh):
    for _ in range(2):
        assert visited(500, 4) == {1}
        seats = crew._idle[0].board.seats
        deadline = time.monotonic() + 30
        while not seats[1:4, crew.ASLEEP].all() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert seats[:5, crew.ASLEEP].tolist() == [0, 1, 1, 1, 0]


def test_the_leader_works_alone_where_no_thread_can_start(fresh, monkeypatch):
    def cannot(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", cannot)
    assert visited(500, 4) == {1}


def test_ctrl_c_is_noticed_within_a_job_and_leaves_the_crew_usable(fresh, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupted_once_begun(kernel, *args, call=native.call, **options):
        result = call(kernel, *args, **options)
        if kernel is crew.lead:
            signal.raise_signal(signal.SIGINT)
        return result

    visits = np.zeros((5000, 1), np.int64)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "call", interrupted_once_begun)
        Threads(2).run(visit, len(visits), LARGE, visits, np.zeros(len(visits), bool))
    assert visits.sum() == 2 * crew.MOST_SHARE // LARGE
    assert (visited(500, 2), len(crew._idle)) == ({1}, 1)


def test_a_process_ends_while_its_threads_spin():
    script = "import numpy, opcli; opcli.run('shard-index', {'X': numpy.zeros(10**6, int)}, threads=8, **%r)"
    command = [sys.executable, "-c", script % {"index_num": 4, "nshards": 2, "shard_id": 0}]
    done = subprocess.run(command, env=environment(), capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
