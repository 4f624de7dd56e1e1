"""Calls from threads and forks, and where no thread can start."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import run, save

import opcli
from opcli.host import threads

pytestmark = pytest.mark.usefixtures("here")


def pooled(_=None):
    big = {"X": np.ones((300_000, 8), "f4"), "X@LOD0": np.arange(0, 300_001, 3)}
    return opcli.run("sequence-pool", big, pooltype="SUM", threads=3, memory="4M")["Out"].mean()


def test_where_no_thread_can_start(monkeypatch):
    def cannot(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", cannot), monkeypatch.setattr(threads, "_idle", [])
    source = save("in.h5", {"X": np.ones((900_000, 4)), "lod": [0, 900_000]}, compression="gzip")
    assert run("sequence-pool", source, "--threads", 4, "--memory", "20M")["Out"].tolist() == [[1] * 4]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_fork_and_from_threads():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(pooled, range(12))) == [3] * 12
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert processes.map_async(pooled, range(4)).get(60) == [3] * 4
