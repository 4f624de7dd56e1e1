"""`opcli inspect`."""

import shlex

import h5py
import numpy as np
import pytest
from helpers import POOL, SAMPLES, cli, save

pytestmark = pytest.mark.usefixtures("here")


def test_inspect():
    x = np.array([[1, np.nan], [np.inf, 4], [-2, 5]])
    save("in.h5", {"X": x, "X@LOD0": [0, 0, 3], "[bold]": [1j], "g/Counts": [2, 3]}, {"a[/]": "b"}, compression="gzip")
    root, group = cli("inspect", "in.h5", "--json").json["groups"]
    assert root["tensors"][0]["statistics"] == {"min": -2, "max": 5, "mean": 2, "nan": 1, "inf": 1}
    assert root["tensors"][0]["lod"][0]["histogram"] == {"0": 1, "1": 0, "2–3": 1}
    assert [fit["command"] for fit in group["fits"]] == ["opcli run huffman-tree in.h5:/g"]
    out = cli("inspect", "in.h5", columns=80).out
    assert all(words in out for words in ("[bold]", "a[/]", "deflate", "complex", "opcli run sequence-pool in.h5"))


@pytest.mark.parametrize(
    "path", sorted({*SAMPLES.glob("*.[hn]*")} - {SAMPLES / "python-words.npz"}), ids=lambda path: path.name
)
def test_inspect_gives_commands_that_run(path):
    commands = [fit["command"] for group in cli("inspect", path, "--json").json["groups"][:2] for fit in group["fits"]]
    assert commands
    for command in (command for command in commands if not command.endswith(" N")):
        cli(*shlex.split(command.partition("|")[0])[1:], "--no-output")


@pytest.mark.parametrize("bad", [np.nan, -np.inf, np.float32(1e20)])
def test_the_first_bad_step_is_named(bad):
    def step(value):
        return {"X": [[1e19], [2], [3], [value]], "X@LOD0": [0, 1, 3], "X@LOD1": [0, 1, 1, 4], "note": "text"}

    save(
        "dump.h5", {f"step_{i}/{name}": value for i in range(12) for name, value in step(bad if i >= 9 else 0).items()}
    )
    for place in ("dump.h5:/step_*", "dump.h5"):
        out = cli("inspect", place, "--check-finite", status=1).out
        assert out.startswith("dump.h5:/step_9: X[3, 0] is") and out.endswith("in sequence 2 of outer sequence 1\n")
    assert cli("inspect", "dump.h5:/step_[0-8]", "--check-finite", "--json").json["tensors"] == 27


def test_a_link_back_up_is_not_followed():
    with h5py.File(save("in.h5", {f"g/{name}": value for name, value in POOL.items()}), "r+") as file:
        file["g/up"] = h5py.SoftLink("/")
    assert len(cli("inspect", "in.h5", "--json").json["groups"]) == 2


def test_a_named_type_is_no_damage():
    with h5py.File(save("in.h5", POOL), "a") as file:
        file["kind"] = np.dtype([("step", "i8")])
    assert "named type" in cli("inspect", "in.h5").out
    assert cli("inspect", "in.h5", "--check-finite", "--json").json["finite"]
    assert "2 of 2 tensors match" in cli("compare", "in.h5", "in.h5").out


def test_a_member_that_is_no_tensor_hides_no_later_nan_and_is_not_vouched_for():
    log = np.zeros(2, [("loss", "f4")])
    save("in.h5", {"step_0/log": log, "step_0/X": [1.0], "step_1/X": [np.nan]})
    assert "step_1: X[0] is nan" in cli("inspect", "in.h5", "--check-finite", status=1).out
    assert "log has a compound type" in cli("inspect", "in.h5:/step_0", "--check-finite", status=2).err
