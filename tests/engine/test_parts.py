"""A job in parts gives what it gives whole. `test_cluster.py` runs parts on real workers."""

import os

import numpy as np
import pytest
from helpers import assert_close, assert_conforms, cli, conformance_runs, load, refused, run, save

import opcli
from opcli.checks.conformance import directions, is_small

pytestmark = pytest.mark.usefixtures("here", "dirty_buffers", "in_parts")
CASES = conformance_runs(keep=lambda each: each.dtype in ("", "float64") and is_small(each.case) and not each.compat)
OFFSETS = np.array([0, 0, 1, 90, 90, 93, 120, 120])


@pytest.mark.parametrize("each", list(CASES))
def test_case(each):
    problem, suffix = each.problem(), (".npz", ".h5")[len(each.name) % 2]
    source = save("in.npz", problem.tensors, problem.attrs)
    for grad in directions(each.operator):
        results = run(each.operator.name, source, *["--grad"] * grad, "--memory", 400, to="out" + suffix)
        assert_conforms(problem, grad, results)
    assert sorted(os.listdir()) == ["in.npz", "out" + suffix]


@pytest.mark.parametrize("pooltype", ["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"])
def test_a_sequence_that_many_parts_share(rng, pooltype):
    x = rng.integers(0, 4, (120, 3)).astype("f4")  # with ties
    x[50, 1] = np.nan
    tensors = {"X": x, "X@LOD0": OFFSETS}
    args = "run", "sequence-pool", save("in.h5", tensors), "--pooltype", pooltype, "--memory", 200, "--json"
    assert cli(*args, "-o", "out.h5").json["parts"] > 9
    assert_close(load("out.h5"), opcli.run("sequence-pool", tensors, pooltype=pooltype))
    assert cli(*args, "-o", "out.h5", "--resume").json["status"] == "up to date"  # so its checksum is right


@pytest.mark.parametrize("target", [("-o", "out.npz"), ("--no-output",)])
def test_the_losses_of_shifted_documents_add_up(rng, target):
    tensors = {"Logits": rng.normal(size=(120, 5)), "Label": rng.choice([-100, 1, 4], 120), "Logits@LOD0": OFFSETS}
    expected = opcli.run("softmax-cross-entropy", tensors, shift=True)
    report = cli("run", "softmax-cross-entropy", save("in.h5", tensors), "--shift", "--memory", 900, *target, "--json")
    assert report.json["parts"] > 9
    assert report.json["loss"]["rows"] == expected["SequenceRows"].sum()
    assert report.json["loss"]["sum"] == pytest.approx(expected["Loss"].sum())
    if "-o" in target:
        assert_close(load("out.npz"), expected)
        assert load("out.npz")["Loss"].tobytes() == expected["Loss"].tobytes()


def test_a_bad_row_in_a_late_part(rng):
    source = save("in.h5", {"X": rng.normal(size=(99, 4)), "W": rng.normal(size=(7, 4)), "Label": [1] * 98 + [7]})
    refused("linear-cross-entropy", source, "--grad-ones", "--memory", 900, saying="Label[98, 0] is 7")
