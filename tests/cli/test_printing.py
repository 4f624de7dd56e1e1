"""What the command line prints, and where."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import COMMAND, POOL, POOLED, SCE, SCORES, cli, environment, finish, load, save, spawn

from opcli import ops

pytestmark = pytest.mark.usefixtures("here")


def test_the_report_keeps_names_as_text():
    source = save("[red]:smile:.npz", {**POOL, "[/bold]\x1b[2J": [1]})
    out = cli("run", "sequence-pool", source, columns=80).out
    assert "[red]:smile:.npz" in out and "ignored: [/bold]\\x1b[2J" in out and "\x1b" not in out
    assert all(word in out for word in ("read", "compile", "kernel", "write", "GB/s", "pooltype", "default"))
    assert max(map(len, out.splitlines())) <= 80
    assert cli("run", "sequence-pool", source, "--quiet").out == ""
    assert load("[red]:smile:.sequence-pool.npz")["Out"].tolist() == POOLED


def test_the_phases_add_up_to_no_more_than_the_total():
    *phases, total = cli("run", "sequence-pool", save("in.h5", POOL), "--json").json["seconds"].values()
    assert len(phases) == 4 and 0 < sum(phases) <= total


@pytest.mark.parametrize("operator", ops.operators(), ids=lambda operator: operator.name)
def test_help_and_ops_follow_from_the_declaration(operator):
    helped, shown = cli("run", operator.name, "--help").out, cli("ops", operator.name).out
    for word in (*(a.flag for a in operator.attributes), *(t.name for t in (*operator.inputs, *operator.outputs))):
        assert word in helped and word in shown
    assert operator.name in cli("ops").out and cli("ops", operator.name, "--json").json["formula"] == operator.formula


@pytest.mark.parametrize("words", ["", "run", "run hsigmoid", "bench hsigmoid", "grad-check sample-logits"])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "opcli", *words.split(), "--help"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not {"numba", "h5py"} & imported


@pytest.mark.parametrize(
    "args", ["compare in.h5 in.h5", "run sequence-pool in.h5 in2.h5 --json", "--help", "ops", "run --help"]
)
def test_a_closed_pipe_is_141(args):
    save("in.h5", POOL), save("in2.h5", POOL)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *args.split()], env=environment(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_one_refusal_has_its_json_line():
    for source in (save("in.npz", SCORES | {"Label": [9, 0, 0]}), "gone.npz"):
        line = cli("run", SCE, source, "--json", status=2).json
        assert line["status"] == "refused" and str(source) in line["error"]


def test_a_name_cannot_forge_a_line():
    source = save("e.h5", {"A\nok 9 of 9 tensors match": [1.0]})
    for ran in (
        cli("compare", save("a.h5", {"A": [1.0]}), source, status=1),
        cli("inspect", source),
        cli("run", SCE, source, status=2),
    ):
        assert not any(line.startswith("ok") for line in (ran.out + ran.err).splitlines())


def test_an_ascii_terminal_gets_ascii_marks():
    out = finish(spawn("run", "sequence-pool", save("in.h5", POOL), env={"PYTHONIOENCODING": "ascii"})).out
    assert "in.h5 -> in.sequence-pool.h5" in out and "3 x 2" in out and "?" not in out


def test_a_loss_that_is_not_finite_names_its_row():
    logits = np.zeros((3, 2000, 2), "f4")
    logits[1, 777] = np.nan
    assert (
        "from row [1, 777]"
        in cli(
            "run",
            SCE,
            save("in.npz", {"Logits": logits, "Label": np.zeros((3, 2000), int)}),
            "--no-shift",
            "--memory",
            "9K",
        ).out
    )
