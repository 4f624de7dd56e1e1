"""Whose memory, stream and card a job uses."""

import gc

import numpy as np
import pytest
from helpers import POOL, POOLED
from ptx.runner import ARENA, ORDERS, Runner
from ptx.stubs import installed

import opcli
from opcli.kernels.gpu.card import open_card
from opcli.kernels.gpu.launch import launcher_on


def pooled(tensors, **options):
    return opcli.run("sequence-pool", tensors, device="gpu", **options)["Out"]


def in_cupy(runner, tensors):
    import cupy

    made = {}
    for name, value in tensors.items():
        value = np.ascontiguousarray(value)
        made[name] = cupy.ndarray(value.shape, value.dtype, cupy.cuda.MemoryPointer(cupy.cuda.Memory(value.nbytes), 0))
        runner.write(made[name].data.ptr, value.ctypes.data, value.nbytes)
    return made


@pytest.mark.parametrize("has_pools", [True, False])
def test_opcli_keeps_none_of_the_cards_memory(has_pools):
    runner = Runner()
    runner.has_pools = has_pools
    with installed(runner):
        for rows in (10, 1000, 30):
            assert pooled({"X": np.ones((rows, 4)), "X@LOD0": np.array([0, rows])}).tolist() == [[1] * 4]
        gc.collect()  # Numba leaves the frames of a call that compiles in a cycle
        assert (runner.allocated, runner.idle_limits) == ({}, [ARENA] * has_pools)  # an eighth of the card
        assert len(runner.pinned) == 2  # a cell for faults, and the largest block


def test_a_full_card_is_a_refusal_and_the_next_job_runs():
    with installed(Runner()) as runner:
        runner.used = ARENA - 5000
        with pytest.raises(opcli.InputError, match=r"out of memory.*lower memory"):
            pooled({"X": np.ones((1000, 4)), "X@LOD0": np.array([0, 1000])})
        assert pooled(POOL).tolist() == POOLED


@pytest.mark.parametrize("order", ORDERS)
def test_a_result_outlives_the_callers_stream(order):
    import cupy

    with installed(Runner(order)) as runner:
        tensors = in_cupy(runner, POOL)
        with cupy.cuda.Stream(non_blocking=True):
            out = pooled(tensors)
            assert runner.streams[-4].queued  # the caller's, which was made before opcli's three
        gc.collect()
        again = pooled({"X": out, "X@LOD0": np.arange(len(out) + 1)})
        assert np.asarray(out).tolist() == np.asarray(again).tolist() == POOLED
        del out, again
        assert len(runner.allocated) == len(tensors)


def test_an_array_on_another_card_opens_that_card_alone():
    import cupy

    head = {"X": np.zeros((2, 3)), "W": np.ones((4, 3)), "Label": np.array([0, 1])}
    with installed(Runner()) as runner:
        with cupy.cuda.Device(3):
            tensors = in_cupy(runner, head)
        loss = opcli.run("linear-cross-entropy", tensors, device="gpu")["Loss"]
        np.testing.assert_allclose(np.asarray(loss), np.log(4))
        assert runner.opened == {3} and runner.ordinal_of(loss.address) == 3
        with pytest.raises(opcli.InputError, match="W is on another GPU"):
            opcli.run("linear-cross-entropy", tensors | in_cupy(runner, {"W": head["W"]}), device="gpu")


def test_a_table_that_changes_in_place_is_sent_again_and_16_bits_cross_as_16():
    tensors = {"Ids": np.array([0, 1]), "lod": np.array([0, 2]), "W": np.ones((5000, 8), "f2")}
    with installed(Runner()) as runner:
        for value in (1, 3):
            tensors["W"][...] = value
            assert opcli.run("embedding-pool", tensors, device="gpu")["Out"].tolist() == [[value] * 8]
    assert runner.counts["bytes uploaded"] < 2.01 * tensors["W"].nbytes


def test_a_foreign_array_is_used_where_it_lies_and_after_its_stream():
    class Foreign:
        def __init__(self, array, stream):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | {"stream": stream}

    with installed(Runner()) as runner:
        with (card := open_card()).driver:
            tensors = {
                name: Foreign(launcher_on(card, stream := card.driver.new_stream()).put(value), stream)
                for name, value in POOL.items()
            }
        for _ in range(2):
            runner.counts.clear()
            assert np.asarray(pooled(tensors)).tolist() == POOLED
        assert runner.counts["bytes uploaded"] == 0
        with pytest.raises(opcli.InputError, match="is on a GPU"):
            opcli.run("sequence-pool", tensors)
