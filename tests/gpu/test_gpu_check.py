"""`make gpu-check` and `opcli bench --device gpu`, on the runner."""

import json
import subprocess
import sys

import numpy as np
from gpu_check import SANITIZERS, Check, missed_aims
from helpers import LCE, ROOT, call
from inputs import layer
from ptx.runner import Runner
from ptx.stubs import installed

import opcli
from opcli.bench import verify
from opcli.checks.conformance import Conformance
from opcli.ops.case import Case


def test_the_stages_in_their_order(here):
    command = [sys.executable, ROOT / "tests" / "gpu_check.py", "figures", "--rehearse"]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    figures = json.loads((here / "figures" / "figures.json").read_text())
    stages = figures["stages"]
    assert list(stages)[:3] == ["first", "eager-sequence-pool", "tests"]
    assert all(outcome == "passed" for name, outcome in stages.items() if name not in ("sanitizers", *SANITIZERS))
    assert all(f"{name}: {outcome}" in said for name, outcome in stages.items())
    bench = figures["benchmarks"]["eager-sequence-pool"]
    assert "PTX runner" in bench["device"] and bench["rows"][0]["kernel_seconds"] > 0


def test_the_small_workloads_are_right_and_timed():
    command = [sys.executable, "-m", "ptx", "bench", "--device", "gpu", "--workload", "small", "--seconds", "0"]
    rows = json.loads(subprocess.check_output([*command, "--json"], cwd=ROOT / "tests"))["rows"]
    assert len(rows) >= 7 and all(row["kernel_seconds"] > 0 and not row["problem"] for row in rows)


def test_a_missing_sanitizer_is_skipped_and_one_that_objects_fails(here, monkeypatch):
    monkeypatch.setenv("PATH", str(here))
    check = Check(here, is_rehearsal=True)
    check.sanitizers()
    assert "skipped" in json.loads((here / "figures.json").read_text())["stages"]["sanitizers"]
    assert not check.has_failed()
    (here / "compute-sanitizer").write_text('#!/bin/sh\n[ "$2" != racecheck ]\n')
    (here / "compute-sanitizer").chmod(0o755)
    check.sanitizers()
    assert [check.figures["stages"][tool] for tool in SANITIZERS] == ["passed", "failed", "passed"]
    assert check.has_failed()


def test_the_aims_both_ways():
    row = {"operator": "sequence-pool", "workload": "skewed", "direction": "forward"}
    assert not list(missed_aims([row | {"bandwidth_share": 0.8, "peers": {"torch": {"speedup": 3.1}}}]))
    assert len(list(missed_aims([row | {"bandwidth_share": 0.6, "peers": {"torch": {"speedup": 2.9}}}]))) == 2


def test_the_benchmark_passes_rounded_slopes_and_fails_a_lost_softmax(rng):
    """Without its softmax, the gradient is wrong only in entries that are a thousandth of the largest."""
    tensors = layer(rng, 24, 64, 1000) | {"Label": np.arange(24)}
    problem = Conformance(opcli.ops.find(LCE)[0], Case("", tensors, {}), "bfloat16").problem()
    with installed(Runner()):
        found = call(problem, True, problem.inputs(True), device="gpu")
    assert not verify.check(problem, True, lambda changed: found, "gpu")
    assert verify.check(problem, True, lambda changed: found, "cpu")
    found["W@GRAD"][24:] = 0
    assert "W@GRAD" in verify.check(problem, True, lambda changed: found, "gpu")
