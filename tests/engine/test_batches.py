"""Many inputs: in one process."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import POOL, POOLED, batches, cli, load, save

from opcli.storage import hdf5

pytestmark = pytest.mark.usefixtures("here")


def test_totals_weigh_each_row_alike_and_leave_out_what_was_refused(rng):
    files = batches(3, rng)
    args = "run", "hsigmoid", *files, "--with", "model.h5", "-o", "out/deep"
    *reports, last = cli(*args, "--json").lines
    losses = np.concatenate([load(report["output"])["Out"] for report in reports])
    assert (last["total"]["rows"], last["total"]["complete"]) == (12, True)
    assert last["total"]["perplexity"] == pytest.approx(np.exp(losses.mean()))
    assert f"{np.exp(losses.mean()):.6g}" in cli(*args, columns=80).out
    save(files[1], {"X": np.ones((1, 4)), "Label": [10]})
    ran = cli(*args, "gone.h5", "--json", status=2)
    assert (ran.lines[-1]["total"]["rows"], ran.lines[-1]["total"]["complete"]) == (8, False)
    assert "b1.npz" in ran.err and "gone.h5" in ran.err


def test_a_model_is_read_once(rng, monkeypatch):
    reads, fetch = [], hdf5.open_dataset
    monkeypatch.setattr(hdf5, "open_dataset", lambda *args: reads.append(args[1]) or fetch(*args))
    files = batches(4, rng)
    cli("run", "hsigmoid", *files, "--with", "model.h5", "--no-output")
    assert reads == ["model.h5: W"] and len(os.listdir()) == 5


def test_resume_redoes_only_what_has_changed(rng):
    args = "run", "hsigmoid", *batches(3, rng), "--with", "model.h5", "--resume", "--json"

    def redone(*flags):
        *reports, last = cli(*args, *flags).lines
        assert last["total"]["sum"] == pytest.approx(sum(load(report["output"])["Out"].sum() for report in reports))
        return [report["input"][1] for report in reports if report["status"] == "done"]

    assert redone() == ["0", "1", "2"] and redone() == redone("--threads", 1) == []
    os.utime("b1.npz", ns=(1, 1))
    Path("b2.hierarchical-sigmoid.npz").unlink()
    assert redone() == ["1", "2"]
    assert len(redone("--compat", "paddle")) == len(redone()) == 3
    os.utime("model.h5", ns=(1, 1))
    assert len(redone()) == 3


def test_groups_run_in_natural_order():
    save("d.h5", {f"step_{i}/{name}": value for i in (10, 9) for name, value in POOL.items()} | {"step_count": 2})
    *reports, _ = cli("run", "sequence-pool", "d.h5:/step_*", "--json").lines
    assert [report["output"] for report in reports] == ["d.step_9.sequence-pool.h5", "d.step_10.sequence-pool.h5"]
    assert "no group that matches" in cli("run", "sequence-pool", "d.h5:/x*", status=2).err


def test_earlier_outputs_among_the_inputs_are_skipped():
    cli("run", "sequence-pool", save("a.h5", POOL), save("b.npz", POOL))
    assert cli("run", "sequence-pool", *sorted(os.listdir())).out.count("skipped: an earlier output") == 2
    assert len(os.listdir()) == 4


def test_clashes_are_refused_before_the_start():
    save("a.h5", POOL), save("a.hdf5", POOL), save("a.sequence-pool.h5", POOL)
    for args, saying in (
        ("a.hdf5 -o out", "both be written"),
        ("a.sequence-pool.h5 --force", "itself an input"),
        ("./a.h5 --no-output", "same input"),
        ("a.hdf5 -o x.h5", "folder"),
    ):
        assert saying in cli("run", "sequence-pool", "a.h5", *args.split(), status=2).err
    assert len(os.listdir()) == 3


def test_one_input_may_go_to_a_folder():
    cli("run", "sequence-pool", save("a.h5", POOL), "-o", "out/")
    assert load("out/a.sequence-pool.h5")["Out"].tolist() == POOLED
