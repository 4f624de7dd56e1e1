"""`opcli verify`, on a port that is a small script."""

import os
import signal
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import h5py
import psutil
import pytest
from helpers import cli, finish, load, spawn

from opcli.checks import conformance

pytestmark = pytest.mark.usefixtures("here")
PORT = """
import sys, h5py, numpy as np
source, output, most = sys.argv[1], sys.argv[2], int(sys.argv[3])
with h5py.File(source) as f:
    assert not {"expected", "tolerance", "Out", "Out@GRAD"} & set(f)
    x, lod, pad = f["X"][()], f["X@LOD0"][()], f.attrs["pad_value"]
rows = [x[a:b][:most].sum(0, "f8") if b > a else np.full(x.shape[1], pad) for a, b in zip(lod, lod[1:])]
np.savez(output, Out=np.array(rows, x.dtype))
"""
SUMS = "verify", "sequence-pool", "--forward", "--dtype", "float32", "--only", "pooltype=sum", "-j", 2


@pytest.fixture
def few_cases(monkeypatch):
    suite = conformance.suite
    wanted = "sum-empty-sequences", "sum-B5-T3-D7", "sum-B67-T40-D1", "sum-long", "max-B5-T3-D7"
    wanted += ("sum-empty-sequences-padded-1",)
    monkeypatch.setattr(conformance, "suite", lambda *args: [each for each in suite(*args) if each.case.name in wanted])


def port(most):
    Path("a port.py").write_text(PORT)
    return "--", sys.executable, "a port.py", "{input}", "{output}", most


def test_a_right_port_passes(few_cases):
    assert "6 of 6 cases pass" in cli(*SUMS, "--random", 2, *port(10**9)).out
    assert "sum-empty-sequences-padded-1" in cli(*SUMS, "--extensions", *port(10**9), status=1).out


def test_a_wrong_port_fails_with_its_input_shrunk(few_cases):
    report = cli(*SUMS, "--keep", "kept", "--json", "--junit", "report.xml", *port(256), status=1).json
    assert [case["case"] for case in report["cases"] if not case["passed"]] == ["sum-long-float32"]
    (kept,) = Path("kept").iterdir()
    assert load(kept)["X"].shape == (257, 1)
    cli("run", "sequence-pool", kept, "-o", "ours.h5"), cli("compare", "ours.h5", f"{kept}:/expected/forward")
    suite = ElementTree.parse("report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "1")


@pytest.mark.parametrize(
    ("script", "status", "saying"),
    [
        ("echo one >&2; echo the last words >&2; exit 3", "crashed", "the last words"),
        ("kill -SEGV $$", "crashed", "Segmentation fault"),
        ("sleep 30", "timed out", "no answer in 0.3 s"),
        ("true", "no output", "wrote nothing"),
        ('echo rubbish rubbish > "$1"', "no output", "its output is damaged"),
        ('cp "$0" "$1"', "wrong", "it is missing"),
    ],
)
def test_ways_to_fail(few_cases, script, status, saying):
    out = cli(*SUMS, "--timeout", 0.3, "--", "sh", "-c", script, "{input}", "{output}", status=1).out
    assert status in out and saying in out and "0 of 4" in out


def test_a_gradient_gets_its_direction_and_the_stored_results(few_cases):
    command = "--", "sh", "-c", 'cp "$0" seen-$2.h5', "{input}", "{output}", "{direction}"
    cli("verify", "sequence-pool-grad", "--only", "pooltype=MAX", "--dtype", "bfloat16", *command, status=1)
    assert os.listdir() == ["seen-grad.h5"]
    with h5py.File("seen-grad.h5") as file:
        assert set(file) == {"X", "X@LOD0", "Out@GRAD", "MaxIndex"}
    assert "bfloat16" in cli("inspect", "seen-grad.h5").out


@pytest.mark.parametrize(
    ("args", "saying"),
    [
        ("sequence-pool -- true", "needs {input}"),
        ("shard-index -- ./nothing {input} {output}", "cannot be started"),
        ("shard-index --grad -- true {input} {output}", "no gradient"),
        ("shard-index --only colour=red -- true {input} {output}", "ATTRIBUTE=VALUE"),
        ("shard-index --only nshards=99 -- true {input} {output}", "no case"),
        ("shard-index", "name the port once"),
        ("shard-index --function a.py:f -- true {input} {output}", "name the port once"),
        ("shard-index --function a.py:f", "there is no file a.py"),
        ("shard-index --function a.py", "FILE:NAME"),
        ("shard-index --case nothing --function a.py:f", "--case nothing matches no case"),
        ("shard-index --expect-fail nothing --function a.py:f", "--expect-fail nothing matches no case"),
        ("shard-index --loosen nan --function a.py:f", "above 0"),
        ("shard-index --nshards 2 --function a.py:f", "--only"),
        ("shard-index --on in.h5 --random 2 --function a.py:f", "takes the place of the cases"),
    ],
)
def test_refusals(args, saying):
    assert saying in cli("verify", *args.split(), status=2).err


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["command", "function"])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_children_and_scratch_files_do_not_outlive_it(here, how, kind):
    os.mkdir("scratch")
    script = "sleep 100 & echo $! > started; mv started grandchild; wait"
    Path("port.py").write_text(f"import os\ndef hangs(*args): os.system({script!r})")
    port = ("--function", "port.py:hangs") if kind == "function" else ("--", "sh", "-c", script, "{input}", "{output}")
    process = spawn("verify", "shard-index", *port, env={"TMPDIR": here / "scratch"})
    while not os.path.exists("grandchild") and process.poll() is None:
        time.sleep(0.02)
    grandchild = psutil.Process(int(Path("grandchild").read_text()))
    process.send_signal(how)
    finish(process, 130 if how == signal.SIGTERM else -how)
    for _ in range(200):
        if not os.listdir("scratch") and has_ended(grandchild):
            break
        time.sleep(0.02)
    assert not os.listdir("scratch") and has_ended(grandchild)
