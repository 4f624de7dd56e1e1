"""grad-check, compare, inspect and cases."""

import os
import shlex
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from helpers import POOL, ROOT, SAMPLES, assert_close, cli, load, run, save

from opcli import ops
from opcli.checks import gradients, windows

pytestmark = pytest.mark.usefixtures("here")
RECORDED = ROOT / "tests" / "recorded"


def test_every_built_in_gradient_passes():
    report = cli("grad-check", "--json").json
    assert {check["operator"] for check in report["checks"]} == {op.name for op in ops.operators() if op.differentiated}
    assert any("padded" in check["case"] for check in report["checks"])


def test_ties_are_skipped_and_counted(rng):
    source = save("in.h5", {"X": rng.normal(size=(19, 17)).round(), "lod": [0, 6, 7, 19]})
    ties = cli("grad-check", "sequence-pool", source, "--pooltype", "max", "--json").json["checks"][0]["inputs"][0]
    assert ties["skipped"] > 0 and ties["checked"] + ties["skipped"] == ties["entries"]


def plant(monkeypatch, operator, name, fault):
    gradient = ops.find(operator)[0].passes("cpu").Gradient
    call, finish = gradient.__call__, gradient.finish

    def faulty_call(self, block):
        call(self, block)
        if name in block:
            fault(block[name], block)

    def faulty_finish(self):
        sums = finish(self)
        if name in sums:
            fault(sums[name], None)
        return sums

    monkeypatch.setattr(gradient, "__call__", faulty_call)
    monkeypatch.setattr(gradient, "finish", faulty_finish)


def wrong_sign(values, block):
    values *= -1


def no_division(values, block):
    values *= np.repeat(np.diff(block.offsets), np.diff(block.offsets))[:, None]


def lost_repeat(values, block):
    np.put_along_axis(values, block["Labels"], block["SampledLogits@GRAD"][:, :1], 1)


def one_percent(values, block):
    values.flat[np.abs(values).argmax()] *= 1.01


def one_entry_lost(values, block):
    values.flat[np.flatnonzero(values)[-3]] = 0


def not_a_number(values, block):
    values.flat[0] = np.nan


@pytest.mark.parametrize(
    ("operator", "source", "name", "fault"),
    [
        ("cross-entropy", "", "X@GRAD", wrong_sign),
        ("sequence-pool", RECORDED / "pool-average.h5", "X@GRAD", no_division),
        ("sequence-pool", RECORDED / "pool-max.h5", "X@GRAD", not_a_number),
        ("sample-logits", RECORDED / "sample-logits-keep-hits.h5", "Logits@GRAD", lost_repeat),
        ("hsigmoid", RECORDED / "hsigmoid-clipped.h5", "W@GRAD", one_percent),
        ("hsigmoid", RECORDED / "hsigmoid-custom-sparse.h5", "Bias@GRAD", one_percent),
        ("hsigmoid", SAMPLES / "word2vec-huffman.h5", "W@GRAD", one_percent),
        ("sample-logits", SAMPLES / "gpt2-logits.h5", "Logits@GRAD", one_entry_lost),
        ("sequence-pool", SAMPLES / "minilm-tokens.h5", "X@GRAD", one_entry_lost),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, operator, source, name, fault):
    args = "grad-check", operator, *filter(None, [source])
    cli(*args)
    plant(monkeypatch, operator, name, fault)
    checks = cli(*args, "--json", status=1).json["checks"]
    assert {result["tensor"] + "@GRAD" for check in checks for result in check["inputs"] if result["failed"]} == {name}


def test_paddles_clip_fault_is_caught():
    assert "FAIL" in cli("grad-check", "hsigmoid", "--compat", "paddle", status=1).out


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1, 1e6])
def test_no_false_alarm_at_any_scale(scale, seed, rng):
    x = (rng.normal(size=(40, 6)) * scale).astype("f4")
    tensors = {"X": x, "Logits": x, "W": (rng.normal(size=(6, 6)) / scale).astype("f4"), "Bias": np.zeros(6, "f4")}
    save(
        "in.h5",
        {**tensors, "Label": rng.integers(0, 6, 40), "lod": [0, 1, 1, 40]},
        {"num_classes": 7, "num_samples": 4},
    )
    for args in (
        "sequence-pool --pooltype max",
        "sequence-pool",
        "hsigmoid",
        "sample-logits",
        "softmax-cross-entropy",
        "sampled-softmax-loss",
    ):
        cli("grad-check", *args.split(), "in.h5", "--seed", seed)


def test_a_check_with_nothing_left_fails():
    source = save("in.h5", {"X": np.ones((4, 2)), "lod": [0, 4]})
    assert "nothing is left" in cli("grad-check", "sequence-pool", source, "--pooltype", "max", status=1).out


def test_a_large_file_is_checked_on_a_seeded_range_of_rows(monkeypatch):
    monkeypatch.setattr(gradients, "MOST_ENTRIES", 4000)
    (check,) = cli("grad-check", "sequence-pool", SAMPLES / "minilm-tokens.h5", "--json").json["checks"]
    assert check["rows"][1] - check["rows"][0] == 10 and check["rows"][0] <= check["inputs"][0]["position"][0]


def test_a_ports_gradients_are_judged():
    source = RECORDED / "hsigmoid-wide.h5"
    port = load(source, "exact/grad")
    cli("grad-check", "hsigmoid", source, "--gradients", f"{source}:/paddle/grad")
    port["W@GRAD"][201, 17] += 0.001
    assert "[201, 17]" in cli("grad-check", "hsigmoid", source, "--gradients", save("port.npz", port), status=1).out
    del port["W@GRAD"]
    assert "missing" in cli("grad-check", "hsigmoid", source, "--gradients", save("port.npz", port), status=1).out
    assert "none of X@GRAD" in cli("grad-check", "hsigmoid", source, "--gradients", source, status=2).err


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


def test_a_port_from_cases_to_a_verdict():
    cli("cases", "-o", "cases")
    assert sorted(os.listdir("cases")) == [operator.name for operator in ops.operators()]
    assert sum(path.stat().st_size for path in Path("cases").rglob("*.h5")) < 100e6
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
