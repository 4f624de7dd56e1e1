"""`opcli grad-check` passes right gradients and catches planted faults."""

import numpy as np
import pytest
from helpers import ROOT, SAMPLES, cli, load, save

from opcli import ops
from opcli.checks import gradients

pytestmark = pytest.mark.usefixtures("here")
RECORDED = ROOT / "tests" / "recorded"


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


def test_every_built_in_gradient_passes():
    report = cli("grad-check", "--json").json
    assert {check["operator"] for check in report["checks"]} == {op.name for op in ops.operators() if op.differentiated}
    assert any("padded" in check["case"] for check in report["checks"])


def test_ties_are_skipped_and_counted(rng):
    source = save("in.h5", {"X": rng.normal(size=(19, 17)).round(), "lod": [0, 6, 7, 19]})
    ties = cli("grad-check", "sequence-pool", source, "--pooltype", "max", "--json").json["checks"][0]["inputs"][0]
    assert ties["skipped"] > 0 and ties["checked"] + ties["skipped"] == ties["entries"]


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


def test_the_report_is_the_same_from_any_number_of_processes():
    one, three = (cli("grad-check", "cross-entropy", "--json", "--threads", count).out for count in (1, 3))
    assert one == three
    assert "--logit-scale" in cli("grad-check", "linear-cross-entropy", "--logit-scale", "nan", status=2).err
