"""Memory that is used again."""

import numpy as np
import pytest

from opcli.host import buffers
from opcli.kernels.launch import Threads


def test_memory_is_recycled_only_when_no_view_of_it_is_left():
    first = buffers.empty((3 << 20,), "f4")
    address, view = first.ctypes.data, first[5:].reshape(-1, 1).view("i4")
    del first
    second = buffers.empty((3 << 20,), "f4")
    assert second.ctypes.data != address
    del view
    assert address in [
        array.ctypes.data for array in [buffers.empty((3 << 20,), "f4") for _ in range(len(buffers._idle))]
    ]


def test_idle_memory_is_capped(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_IDLE", 20 << 20)
    held = [buffers.empty((8 << 20,), "u1") for _ in range(5)]
    held.clear()
    assert sum(map(len, buffers._idle)) <= 20 << 20


@pytest.mark.parametrize("rows", [1_000_003, 6_000_003])
def test_recycled_zeros_are_zeros(rows):
    for _ in range(3):
        array = Threads(3).zeros((rows, 3), np.float32)
        assert not array.any()
        array[...] = 1
        del array
