"""A run reads one version of each file, and trusts no output that has changed."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import HEAD, W, cli, environment, load, refused, save

from opcli.engine.batch import schedule
from opcli.engine.run import blocks

pytestmark = pytest.mark.usefixtures("here")


def after_first(monkeypatch, module, name, action):
    original, done = getattr(module, name), []

    def call(*args):
        result = original(*args)
        done.append(done or action())
        return result

    monkeypatch.setattr(module, name, call)


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_a_file_that_is_rewritten_in_place_is_refused(monkeypatch, suffix):
    source, newer = (
        save(name + suffix, {"X": np.full((200_000, 2), value), "lod": [0, 200_000]})
        for name, value in (("in", 1.0), ("new", 2.0))
    )

    def rewrite():
        with open(source, "r+b") as file:
            file.write(newer.read_bytes())

    after_first(monkeypatch, blocks, "read", rewrite)
    refused("sequence-pool", source, "--memory", "1M", saying="changed while it was read")


def test_a_model_that_is_replaced_during_a_batch_is_kept_and_then_redone(monkeypatch):
    inputs, model = [save(f"{i}.npz", HEAD) for i in range(3)], save("model.h5", {"W": W})
    args = "run", "linear-cross-entropy", *inputs, "--with", model, "--resume", "--json"
    after_first(monkeypatch, schedule, "attempt", lambda: save("new.h5", {"W": -W}).replace(model))
    old, new = ({(line["status"], line["loss"]["sum"]) for line in cli(*args).lines[:-1]} for _ in range(2))
    assert len(old) == len(new) == 1 and old != new and new.pop()[0] == "done"


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_resume_redoes_an_output_that_lost_a_page(suffix):
    args = (
        "run",
        "sequence-pool",
        save("in.h5", {"X": np.ones((9000, 8)), "lod": np.arange(9001)}),
        "-o",
        "out" + suffix,
        "--resume",
        "--json",
    )
    assert [cli(*args).json["status"] for _ in range(2)] == ["done", "up to date"]
    with open("out" + suffix, "r+b") as file:
        file.seek(40 * 4096), file.write(bytes(4096))
    assert cli(*args).json["status"] == "done" and load("out" + suffix)["Out"].all()


def test_a_file_that_is_cut_under_a_mapping_is_a_refusal():
    script = """
import os
from opcli import cli
from opcli.engine.run import blocks
read = blocks.read
blocks.read = lambda *args: (read(*args), os.truncate("in.h5", 4096))[0]
cli.main()"""
    command = [
        sys.executable,
        "-c",
        script,
        "run",
        "sequence-pool",
        save("in.h5", {"X": np.ones((200_000, 2)), "lod": [0, 200_000]}),
    ]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, os.listdir()) == (2, ["in.h5"]) and "cut short" in done.stderr
