"""`opcli compare`, and the way from `opcli cases` to a verdict."""

import os
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from helpers import assert_close, cli, load, run, save

from opcli.checks import windows

pytestmark = pytest.mark.usefixtures("here")
SPARSE = {"W@GRAD": [[1.0], [2.0]], "W@GRAD@ROWS": [1, 3]}


@pytest.mark.parametrize(
    ("actual", "expected", "status"),
    [
        ([np.nan, np.inf, -0.0], [np.nan, np.inf, 0.0], 0),
        ([1.0], [np.nan], 1),
        ([np.nan], [1.0], 1),
        ([1e308], [np.inf], 1),
        ([np.inf], [1e308], 1),
        ([1 + 1e-11], [1.0], 0),
        ([1 + 1e-9], [1.0], 1),
        (np.float32([1 + 1e-6]), [1.0], 0),
        (np.float16([1.003]), [1.0], 0),
        ([1e-11, 1], [0.0, 1], 0),
        ([1e-9, 1], [0.0, 1], 1),
        ([2e-200], [1e-200], 1),
        ([2e200], [1e200], 1),
        ([1e-300], [0.0], 1),
        ([float(np.float32(-1e20)), 1.1], [float(np.float32(-1e20)), 1], 1),
        (np.uint64([2**63 + 1]), np.uint64([2**63]), 1),
        ([float(2**60)], [2**60 + 1], 1),
        (np.int32([-1]), [-1], 0),
        ([1.0], [[1.0]], 1),
        (np.ones((0, 3)), np.ones((0, 3)), 0),
        (2.0, 3.0, 1),
        (SPARSE, {"W@GRAD": [[0.0], [1], [0], [2], [0]]}, 0),
        (SPARSE, {"W@GRAD": [[0.1], [1], [0], [2]]}, 1),
        (SPARSE, {"W@GRAD": [[0.0], [1]]}, 1),
        ({"w_grad": [[0.0], [1], [0], [2]]}, {**SPARSE, "W@GRAD@HEIGHT": 4}, 0),
        ({"W@GRAD": [[0.0], [1], [0], [2]]}, {**SPARSE, "W@GRAD@HEIGHT": 5}, 1),
        ({"W@GRAD": [[0.5], [1], [0], [1.5]], "W@GRAD@ROWS": [3, 1, 9, 3], "W@GRAD@HEIGHT": 10**15}, SPARSE, 0),
        ({**SPARSE, "W@GRAD@ROWS": [1, 2]}, SPARSE, 1),
        ({"A": [1], "B": [2]}, {"A": [1], "pooltype": "SUM", "seed": 4}, 0),
        ({"A": [1]}, {"A": [1], "step/A": [1]}, 1),
        ({"A": [1]}, {"note": "text"}, 2),
        ({"A": [1], "B": [1j]}, {"A": [1], "B": [2j]}, 2),
    ],
)
def test_compare(actual, expected, status):
    actual, expected = (each if isinstance(each, dict) else {"T": each} for each in (actual, expected))
    cli("compare", save("a.npz", actual), save("e.h5", expected), status=status)


def test_what_compare_reports(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 30), monkeypatch.setattr(windows, "PIECE", 7)
    expected = np.ones((50, 3), "f4")
    actual = expected.copy()
    actual[[4, 41, 30], [1, 2, 0]] = np.nextafter(np.float32(1), 2), 1.5, 1.001
    args = "compare", save("a.h5", {"<[b]\x01>": actual}), save("e.h5", {"<[b]\x01>": expected})
    (verdict,) = cli(*args, "--json", "--junit", "out.xml", status=1).json["files"][0]["tensors"]
    assert (verdict["mismatches"], verdict["max_abs"], verdict["max_rel"], verdict["max_ulp"]) == (2, 0.5, 0.5, 2**22)
    assert [worst["position"] for worst in verdict["worst"]] == [[41, 2], [30, 0]] and verdict["atol"] == pytest.approx(
        1e-5, 0.05
    )
    assert [count for count in verdict["histogram"].values() if count] == [148, 1, 1]
    case = ElementTree.parse("out.xml").find("testsuite/testcase")
    assert case.get("name") == "<[b]?>" and "[41, 2]" in case.find("failure").get("message")
    assert "<[b]\\x01>" in cli(*args, status=1, columns=80).out
    cli(*args, "--rtol", 0, "--atol", 0.5)
    assert "tensors" in cli(*args, "--junit", "e.h5", status=2).err


@pytest.mark.thorough
def test_a_port_from_cases_to_a_verdict():
    cli("cases", "hsigmoid", "-o", "cases", "--no-extensions")
    files = sorted(Path("cases/hierarchical-sigmoid").iterdir())
    for flags, group in (([], "forward"), (["--grad"], "grad")):
        cli("run", "hsigmoid", *files, *flags, "-o", "port")
        report = cli("compare", "port", f"cases/hierarchical-sigmoid:/expected/{group}", "--json").json
        assert len(report["files"]) == len(files) > 20
    os.remove("port/wide-float32.hierarchical-sigmoid.h5")
    assert "missing" in cli("compare", "port", "cases/hierarchical-sigmoid:/expected/forward", status=1).out
    assert "--force" in cli("run", "hsigmoid", files[0], "-o", files[1], status=2).err


def test_cases_in_paddles_form_and_over_other_files():
    cli("cases", "hsigmoid", "-o", ".")
    cli("cases", "hsigmoid", "-o", ".", "--compat", "paddle")
    path = "hierarchical-sigmoid/uneven-tree-float64.h5"
    assert_close(run("hsigmoid", path, "--compat", "paddle"), load(path, "expected/forward"))
    with h5py.File(path) as file:
        assert "float64" in file.attrs["source"] and file.attrs["compat"] == "paddle"
    save(path, {"precious": [1]})
    assert "--force" in cli("cases", "hsigmoid", "-o", ".", status=2).err


def training_run(name, parts_at=(99, 0)):
    steps = [(step, layer) for step in range(12) for layer in range(4)]
    return save(name, {"step_{}/layer_{}".format(*at): np.full(3, 1.0 + (at >= parts_at)) for at in steps})


def test_the_first_difference_and_a_long_comparison(here):
    runs = training_run("a.h5", (7, 2)), training_run("e.h5")
    first = cli("compare", *runs, "--first", status=1).out
    assert (
        "step_7/layer_2 is the first to differ, after 30" in first and "step_10" not in first and "step_6" not in first
    )
    whole = cli("compare", *runs, status=1).out
    assert "30 of 48" in whole and "step_11/layer_3" in whole and "step_6" not in whole and len(whole.splitlines()) < 70
    assert "48 of 48" in cli("compare", runs[1], runs[1], "--first").out


def test_patterns_choose_groups_tensors_and_files(here):
    training_run("a.h5", (7, 2)), training_run("e.h5")
    assert "28 of 28" in cli("compare", "a.h5:/step_[0-6]", "e.h5:/step_[0-6]").out
    assert "step_8/layer_1 is the first" in cli("compare", "a.h5", "e.h5:/step_*/layer_1", "--first", status=1).out
    assert "different patterns" in cli("compare", "a.h5:/step_1*", "e.h5:/step_2*", status=2).err
    assert "nothing to compare" in cli("compare", "a.h5", "e.h5:/epoch_*", status=2).err
    for side in "ae":
        (here / side).mkdir()
        for name in ("step_2", "step_9", "step_10", "notes"):
            save(f"{side}/{name}.npz", {"loss": np.full(2, 1.0 + (side == "a" and name != "step_2"))})
    said = cli("compare", "a/step_*", "e/step_*", "--first", status=1).out
    assert "step_9" in said and "step_10" not in said and "notes" not in said
