"""Repeated calls: their program serves any number of rows, holds no data, and skips no check."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
from helpers import HEAD, POOL, POOLED, W

import opcli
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


@pytest.mark.parametrize(
    ("lod", "options"),
    [
        ({"X@LOD0": np.int32([0, 2, 3])}, {}),
        ({"lod": [0, 2, 3]}, {}),
        ({"lengths": np.array([2, 1])}, {"memory": "1M"}),
        ({"lod": [0, 2, 3], "Mask": None}, {"memory": 1, "outputs": ["out"], "pad_value": 0.5}),
    ],
)
def test_no_spelling_is_planned_twice(planned, lod, options):
    for _ in range(3):
        assert opcli.run("sequence-pool", {"X": POOL["X"], **lod}, **options)["Out"].tolist() == POOLED
    assert len(planned) == 1


def test_none_is_an_absent_tensor(planned):
    with pytest.raises(opcli.InputError, match="needs X "):
        opcli.run("sequence-pool", POOL | {"X": None})
    losses = [
        opcli.run("linear-cross-entropy", HEAD | {"W": W, "Bias": bias})["Loss"] for bias in (None, W[:, 0], None)
    ]
    assert losses[0].tolist() == losses[2].tolist() != losses[1].tolist()


def test_a_users_text_is_not_taken_for_a_flag():
    with pytest.raises(opcli.InputError, match=r"There is: --grad-ones, --memory 5\.[^-]*$"):
        opcli.run("sequence-pool", {"--grad-ones": POOL["X"], "--memory 5": POOL["X"]})


def test_equal_values_that_are_not_the_same_share_no_plan(planned):
    empty = {"X": POOL["X"], "X@LOD0": [0, 0, 3]}
    for pad in (0.0, -0.0, 0.0):
        by_argument = opcli.run("sequence-pool", empty, pad_value=pad)
        by_tensor = opcli.run("sequence-pool", empty | {"pad_value": pad})
        assert np.signbit(by_argument["Out"][0, 0]) == np.signbit(by_tensor["Out"][0, 0]) == np.signbit(pad)


@pytest.mark.parametrize("pooltype", ["SUM", "MAX", "LAST"])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("operator", "data"), [("sequence-pool", "X"), ("embedding-pool", "Ids")])
def test_a_repeated_call_refuses_any_bad_offsets(operator, data, grad, pooltype, rng):
    """The kernels check them as they go, in the ranges of several threads."""
    rows = 30_000
    tensors = {"X": np.ones((rows, 2), "f4")} if data == "X" else {"Ids": np.arange(rows) % 6, "W": W}
    good = np.arange(0, rows + 1, 3)
    call = partial(opcli.run, operator, grad_ones=grad, pooltype=pooltype, threads=3)
    call(tensors | {f"{data}@LOD0": good})
    for at in (0, 1, len(good) - 2, len(good) - 1, *rng.integers(len(good), size=4)):
        for value in (-(2**63), -1, good[at] - 4, good[at] + 4, rows + 1, 2**63 - 1):
            bad = np.where(np.arange(len(good)) == at, value, good)
            with pytest.raises(opcli.InputError, match=rf"{data}@LOD0.* but .*LoD"):
                call(tensors | {f"{data}@LOD0": bad})
