"""Kept plans: they serve any number of rows, hold no data, and skip no check."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from helpers import POOL, operators_on

import opcli
from opcli.checks.conformance import Conformance, cases_of
from opcli.engine import call
from opcli.host import threads


@pytest.fixture
def planned(monkeypatch):
    """Gets an entry whenever a call is planned."""
    calls, bind = [], call.bind
    call.caller.cache_clear()
    monkeypatch.setattr(call, "bind", lambda *args: calls.append(1) or bind(*args))
    return calls


def test_batches_of_any_size_share_a_plan_and_wake_no_thread(planned, monkeypatch):
    monkeypatch.setattr(threads, "Task", None)
    for rows in range(3, 9):
        x = np.arange(2.0 * rows).reshape(rows, 2)
        out = opcli.run("sequence-pool", {"X": x, "X@LOD0": np.array([0, *range(2, rows + 1)])}, pooltype="SUM")["Out"]
        assert out.tolist() == [[2, 4], *x[2:].tolist()]
    assert len(planned) == 1


def test_each_seed_shares_the_plan_and_has_its_own_samples(planned):
    tensors = {"Logits": np.zeros((2, 900)), "Labels": np.array([[1], [2]])}
    lists = [opcli.run("sample-logits", tensors, num_samples=9, seed=seed)["Samples"].tobytes() for seed in (1, 2, 1)]
    assert lists[0] == lists[2] != lists[1] and len(planned) == 1


def test_a_change_in_place_is_seen_and_checked(planned):
    tensors = {name: value.copy() for name, value in POOL.items()}
    opcli.run("sequence-pool", tensors)
    tensors["X"][2] = 0
    assert opcli.run("sequence-pool", tensors)["Out"][1].tolist() == [0, 0]
    tensors["X@LOD0"][1] = 9
    with pytest.raises(opcli.InputError, match="never fall"):
        opcli.run("sequence-pool", tensors)


def test_other_widths_types_and_orders_are_not_misread(planned):
    for x in (
        POOL["X"],
        POOL["X"][:, :1],
        POOL["X"].astype("f8"),
        POOL["X"].astype(">f4"),
        np.asfortranarray(POOL["X"]),
    ) * 2:
        assert opcli.run("sequence-pool", POOL | {"X": x}, pooltype="LAST")["Out"].tolist() == x[1:].tolist()


def test_no_array_is_kept(planned):
    x = POOL["X"].copy()
    opcli.run("sequence-pool", POOL | {"X": x})
    left = weakref.ref(x)
    del x
    gc.collect()
    assert left() is None and call.caller.cache_info().currsize


def test_each_call_warns_of_an_unused_tensor(planned):
    for _ in range(2):
        with pytest.warns(opcli.UnusedWarning, match="Extra"):
            opcli.run("sequence-pool", POOL | {"Extra": POOL["X"]})


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
def test_a_plan_can_be_pickled(operator):
    plan = (
        Conformance(operator, cases_of(operator)[0], "float32").problem().bound(bool(operator.differentiated)).job.plan
    )
    assert pickle.loads(pickle.dumps(plan)) == plan
