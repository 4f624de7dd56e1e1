"""A port that is a function: in a child process, in `opcli.verify`, and in `bench`."""

import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import SCE, cli, load, save
from ports import planted

import opcli

pytestmark = pytest.mark.usefixtures("here")
PORT = """
import os, sys, time
import numpy as np
from beside import SIGN
open("starts", "a").write("x")

def naive(t, attrs, direction):
    print("chatter")
    with np.errstate(all="ignore"):
        return {"y": SIGN * np.log(np.take_along_axis(t["X"], t["Label"], 1))}

def rough(*args): return {"Y": naive(*args)["y"] * np.float32(1.0003)}
def raises(*args): raise NotImplementedError("not yet")
def exits(*args): sys.exit(4)
def dies(*args): print("the last words", file=sys.stderr, flush=True); os.abort()
def hangs(*args): time.sleep(30)
def lists(*args): return [1]
def objects(*args): return {"Y": object()}
"""
FEW = "--forward", "--dtype", "float32", "--case", "plain", "--case", "one-class"


@pytest.fixture
def port(monkeypatch):
    """The arguments for one of the functions."""
    monkeypatch.setattr("sys.path", list(sys.path))
    os.mkdir("a folder")
    Path("a folder/port.py").write_text(PORT)
    Path("a folder/beside.py").write_text("SIGN = -1")
    return lambda name: ("verify", "cross-entropy", "--function", f"a folder/port.py:{name}")


def test_one_process_serves_all_the_cases(port):
    report = cli(*port("naive"), "--forward", "--json", status=1).json
    assert {case["case"] for case in report["cases"] if not case["passed"]} == {
        "zero-and-nan-float32",
        "zero-and-nan-float64",
    }
    assert report["in_common"] is None and Path("starts").read_text() == "x"


@pytest.mark.parametrize(
    ("name", "saying", "starts"),
    [
        ("raises", "crashed  NotImplementedError: not yet", 1),
        ("exits", "SystemExit: 4", 1),
        ("dies", "Aborted", 2),
        ("hangs", "no answer in 0.3 s", 2),
        ("lists", "it returned a list", 1),
        ("objects", "not an array", 1),
    ],
)
def test_ways_to_fail(port, name, saying, starts):
    out = cli(*port(name), *FEW, "--timeout", 0.3 if name == "hangs" else 60, status=1).out
    assert saying in out and "0 of 2" in out and len(Path("starts").read_text()) == starts


def test_a_function_that_cannot_be_loaded_is_refused(port):
    assert "has no attribute 'nothing'" in cli(*port("nothing"), status=2).err
    assert "is no function" in cli(*port("SIGN"), status=2).err
    Path("a folder/beside.py").write_text("import os; os._exit(5)")
    assert "status 5" in cli(*port("naive"), status=2).err


def test_known_failures_and_a_looser_tolerance(port):
    known = "--forward", "--case", "zero*", "--expect-fail", "zero-and-nan-forward", "--junit", "report.xml"
    assert "2 of 4 cases pass, and 2 fail as expected" in cli(*port("naive"), *known).out
    assert ElementTree.parse("report.xml").find("testsuite").get("failures") == "0"
    assert "but it is expected to fail" in cli(*port("naive"), *known, "--expect-fail", "zeros-*", status=1).out
    assert ElementTree.parse("report.xml").find("testsuite").get("failures") == "2"
    cli(*port("rough"), *FEW, "--loosen", 2, status=1)
    cli(*port("rough"), *FEW, "--loosen", 40, "--expect-fail", "soft*")


def test_on_a_users_input_and_in_the_benchmark(port, rng):
    save("mine.npz", {"p": rng.random((50, 30), "f4") + np.float32(1e-3), "Label": rng.integers(0, 30, (50, 1))})
    mine = "mine.npz", "-i", "X=p", "--forward"
    assert "1 of 1 cases pass" in cli(*port("naive"), "--on", *mine).out
    cli(*port("rough"), "--on", *mine, "--keep", "kept", status=1)
    assert len(load("kept/mine.npz-forward.h5")["X"]) == 1
    bench = "bench", "cross-entropy", *mine, "--seconds", 0, "--against"
    (peer,) = cli(*bench, port("naive")[-1], "--json").json["rows"][0]["peers"].values()
    assert peer["speedup"] > 0 and peer["bandwidth_share"] > 0
    assert " ms, " in cli(*bench, port("naive")[-1]).out
    assert "entries differ" in cli(*bench, port("rough")[-1], status=1).err
    assert "not yet" in cli(*bench, port("raises")[-1], status=1).err
    assert "FILE:NAME" in cli(*bench, "jax", status=2).err


def test_a_users_own_gradient_and_axis_reach_the_port(rng):
    tensors = {"Logits": rng.normal(size=(2, 5, 3, 4)), "Label": rng.integers(0, 5, (2, 1, 3, 4))}
    tensors["Loss@GRAD"] = rng.normal(size=(2, 1, 3, 4))
    seen = []
    opcli.verify(SCE, planted(SCE, before=lambda *given: seen.append(given)), on=save("in.h5", tensors), axis=1)
    np.testing.assert_equal(seen[1][0], tensors)
    assert seen[1][1]["axis"] == 1 and "Loss@GRAD" not in seen[0][0]


def test_from_python():
    job = {"only": {"pooltype": ["sum", "first"]}, "case": "*-two-levels", "dtype": np.float32}
    assert "4 of 4 cases pass" in opcli.verify("sequence-pool", planted("sequence-pool"), **job, jobs=2)
    changes_its_inputs = planted("sequence-pool", after=lambda t, attrs, out: [each.fill(0) for each in t.values()])
    opcli.verify("sequence-pool", changes_its_inputs, **job)
    with pytest.raises(AssertionError, match=r"(?s)0 of 4 cases pass.*sum-two-levels-float32, grad: crashed.*division"):
        opcli.verify("sequence-pool", lambda *args: 1 / 0, **job)
    with pytest.raises(AssertionError, match="timed out"):
        opcli.verify("sequence-pool", planted("sequence-pool"), **job, timeout=1e-9)
    for bad in ({"dtype": "int8"}, {"case": "nothing"}, {"pooltype": "SUM"}, {"only": "colour"}):
        with pytest.raises(opcli.InputError, match=r"^(?!.*--)"):
            opcli.verify("sequence-pool", planted("sequence-pool"), **bad)


def test_a_lod_may_be_left_out_but_not_be_wrong():
    def lod(change):
        return planted("sequence-pool", after=lambda t, attrs, out: [change(out, n) for n in list(out) if "@LOD" in n])

    opcli.verify("sequence-pool", lod(dict.pop), case="sum-two-levels")
    with pytest.raises(AssertionError, match="X@GRAD@LOD1: 1 of 6 entries"):
        opcli.verify("sequence-pool", lod(lambda out, name: np.put(out[name], 1, out[name][2])), case="sum-two-levels")


def test_a_derived_seed_is_in_the_input():
    seen = []
    port = planted("sample-logits", before=lambda t, attrs: seen.append(attrs["seed"]))
    opcli.verify("sample-logits", port, case="derived-seed", extensions=True)
    assert len(seen) == 4 and len(set(seen)) == 1


def test_a_shape_may_come_in_paddles_form():
    def as_paddle(more):
        def after(t, attrs, out):
            out["LogitsDim"] = np.empty((*out["LogitsDim"] + more, 0))

        return planted("sample-logits", after=after)

    opcli.verify("sample-logits", as_paddle(0), case="plain", forward=True)
    with pytest.raises(AssertionError, match="LogitsDim"):
        opcli.verify("sample-logits", as_paddle(1), case="plain", forward=True)
