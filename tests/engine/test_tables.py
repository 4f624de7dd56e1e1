"""An operator that the engine has never seen gets several tables, leading axes and parts from its declaration."""

import numpy as np
import pytest
from helpers import ROOT, assert_close, cli, load, save

import opcli
from opcli import ops

pytestmark = pytest.mark.usefixtures("here")
RESULTS = "Out,A@GRAD,B@GRAD,U@GRAD,V@GRAD"


@pytest.fixture(autouse=True)
def four_tables(monkeypatch):
    monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(ROOT / "tests" / "operators")])
    ops.operators.cache_clear()
    yield
    ops.operators.cache_clear()
    ops.find.cache_clear()


def job(rng, lead):
    """The tensors and the results. The tables differ in height and in width."""
    shapes = {"X": (*lead, 3), "Y": (*lead, 11), "A": (400, 3), "B": (90, 11), "U": (57, 3), "V": (57, 11)}
    t = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    t |= {"I": rng.integers(0, 400, lead), "J": rng.integers(0, 90, lead), "Out@GRAD": rng.normal(size=(*lead, 1))}
    x, y, dy = t["X"].reshape(-1, 3), t["Y"].reshape(-1, 11), t["Out@GRAD"].reshape(-1, 1)
    picks_a, picks_b = np.eye(400)[t["I"].ravel()], np.eye(90)[t["J"].ravel()]
    xu, yv = x @ t["U"].T, y @ t["V"].T
    out = (picks_a @ t["A"] * x).sum(1) + (picks_b @ t["B"] * y).sum(1) + (xu * yv).sum(1)
    values = out.reshape(*lead, 1), picks_a.T @ (dy * x), picks_b.T @ (dy * y), (dy * yv).T @ x, (dy * xu).T @ y
    return t, dict(zip(RESULTS.split(","), values, strict=True))


@pytest.mark.parametrize("lead", [(24,), (4, 6), (2, 3, 4)])
def test_a_call(rng, lead):
    tensors, expected = job(rng, lead)
    for memory in (None, None, 900):
        assert_close(opcli.run("four-tables", tensors, grad=True, outputs=list(expected), memory=memory), expected)


@pytest.mark.parametrize("memory", [1, 2000, 7000, "1M"])
def test_a_file_whose_tables_exceed_the_budget(rng, memory):
    tensors, expected = job(rng, (4, 6))
    cli(
        "run", "four-tables", save("in.h5", tensors), "--grad", "--outputs", RESULTS, "--memory", memory, "-o", "out.h5"
    )
    assert_close(load("out.h5"), expected)


def test_a_file_in_parts(rng, in_parts):
    tensors, expected = job(rng, (24,))
    args = "four-tables", save("in.h5", tensors), "--grad", "--outputs", RESULTS, "--memory", 2000, "-o", "out.h5"
    assert cli("run", *args, "--json").json["parts"] == 3
    assert_close(load("out.h5"), expected)
