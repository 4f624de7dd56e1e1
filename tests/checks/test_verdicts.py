"""The tolerances, both ways: honest ports pass, and each planted bug fails."""

import os
import shutil
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
from files import paddle_variable
from helpers import cli, load, run, save
from inputs import layer
from ports import BUGS, PORTS, pairwise_sum, serial, shuffled
from safetensors.numpy import save_file

from opcli import ops
from opcli.checks.conformance import Conformance, directions, suite
from opcli.checks.problem import dense
from opcli.checks.reference import reference
from opcli.checks.rounding import tolerances
from opcli.checks.tolerance import Tolerance, compare_tensors
from opcli.host import arithmetic_dtype
from opcli.ops.case import Case, offsets
from opcli.storage.source import ArraySource

pytestmark = pytest.mark.usefixtures("here")


def answers(each):
    problem = each.problem()
    for grad in directions(each.operator):
        expected, allowed = reference(problem, grad), tolerances(problem, grad)
        allowed |= {name: value for name, value in expected.items() if name.endswith(("@ROWS", "@HEIGHT"))}
        yield each.name, problem, grad, expected, allowed


@cache
def plain_suite(operator, dtype, large=False):
    every = suite(ops.find(operator)[0], dtypes=[dtype])
    chosen = (each for each in every if not each.case.extension and each.case.is_large == large)
    return [answer for each in chosen for answer in answers(each)]


def excesses(cases, add=pairwise_sum, bug="", stored="float32"):
    """For each result, its worst error in units of the tolerance."""
    for case, problem, grad, expected, allowed in cases:
        with np.errstate(all="ignore"):
            results = PORTS[problem.operator.name](problem.as_type("float32").tensors, problem.attrs, grad, add, bug)
            results = {
                name: value.astype(arithmetic_dtype(stored)) if value.dtype.kind == "f" else value
                for name, value in results.items()
            }
        for name in results.keys() & expected.keys():
            each = ArraySource(name, dense(allowed, name)) if name in allowed else None
            verdict = compare_tensors(
                name, ArraySource(name, results[name]), ArraySource(name, dense(expected, name)), Tolerance(each=each)
            )
            yield (verdict.max_excess or 0) if verdict.passed else np.inf, case, name


@pytest.mark.parametrize("add", [serial, pairwise_sum, shuffled])
@pytest.mark.parametrize("operator", PORTS)
def test_an_honest_port_passes_with_room_to_spare(operator, add):
    worst = max(excesses(plain_suite(operator, "float32"), add))
    assert worst[0] < 0.6, worst


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("operator", ["sequence-pool", "softmax-cross-entropy", "hierarchical-sigmoid"])
def test_an_honest_16_bit_port_passes_but_not_on_float32_cases(operator, dtype):
    assert max(excesses(plain_suite(operator, dtype), serial, stored=dtype))[0] < 0.5
    assert max(excesses(plain_suite(operator, "float32")[:2], stored=dtype))[0] > 1


@pytest.mark.parametrize(("operator", "bug"), [(operator, bug) for operator, bugs in BUGS.items() for bug in bugs])
def test_a_planted_bug_fails(operator, bug):
    assert any(excess > 1 for excess, *_ in excesses(plain_suite(operator, "float32"), bug=bug))


REAL_SIZES = {
    "sequence-pool": lambda rng: (
        {"X": rng.normal(size=(25_000, 48)) + 0.5, "X@LOD0": offsets([20_000, 512, 4488])},
        {"pooltype": "SUM"},
    ),
    "softmax-cross-entropy": lambda rng: (
        {"Logits": rng.normal(size=(16, 50_257)) * 3, "Label": rng.integers(0, 50_257, (16, 1))},
        {},
    ),
    "hierarchical-sigmoid": lambda rng: (
        layer(rng, 2048, 64, 9999) | {"Label": rng.integers(0, 10_000, (2048, 1))},
        {"num_classes": 10_000},
    ),
}


@pytest.mark.parametrize("operator", REAL_SIZES)
def test_honest_ports_pass_at_real_sizes(operator, rng):
    cases = list(answers(Conformance(ops.find(operator)[0], Case("real", *REAL_SIZES[operator](rng)), "float32")))
    for add in (serial, pairwise_sum, shuffled):
        assert max(excesses(cases, add))[0] < 0.5, add


def test_a_ports_gradients_get_a_tolerance_for_each_entry():
    source = save("in.npz", {"X": np.float32([[1e-9, 1], [0.5, 0.5]]), "Label": [0, 0]})
    for port, status in (([[-1e9, 0], [-2, 0]], 0), ([[-1e9, 0], [2, 0]], 1), ([[-1e9, 1e-3], [-2, 0]], 1)):
        np.save("port.npy", np.float32(port))
        cli("grad-check", "cross-entropy", source, "--grad-ones", "--gradients", "port.npy", status=status)


@pytest.mark.parametrize("flags", [[], ["--is-sparse"], ["--memory", "2K"]])
def test_gradients_of_a_padded_file_with_tables(rng, flags, monkeypatch):
    monkeypatch.setattr("opcli.checks.rounding.IN_MEMORY", 100)
    tensors = {name: value.astype("f4") for name, value in layer(rng, 40, 6, 99).items()}
    tensors |= {
        "X": tensors["X"].reshape(4, 10, 6),
        "Label": rng.integers(0, 100, (4, 10)),
        "Mask": rng.random((4, 10)) < 0.8,
    }
    args = "hsigmoid", save("in.h5", tensors, {"num_classes": 100, "shift": True}), "--grad-ones", *flags
    port = {
        name: value * np.float32(1 + 2e-6) if value.dtype.kind == "f" else value for name, value in run(*args).items()
    }
    cli("grad-check", *args, "--gradients", save("port.npz", port))
    port["W@GRAD"][0, 3] *= 1.01
    assert "[0, 3]" in cli("grad-check", *args, "--gradients", save("port.npz", port), status=1).out


def test_compare_finds_a_cases_tolerances():
    cli("cases", "cross-entropy", "-o", ".", "--no-extensions")
    case = "cross-entropy/tiny-probabilities-float32.h5"
    results = load(case, "expected/grad")
    assert "for each entry" in cli("compare", save("a.npz", results), f"{case}:/expected/grad").out
    results["X@GRAD"][-1, -1] *= 1.01
    for expected in ("/expected/grad", "/expected/grad/X@GRAD"):
        cli("compare", save("a.npz", results), f"{case}:{expected}", status=1)
    cli("compare", "a.npz", f"{case}:/expected/grad", "--rtol", 0.02)


def status_of(actual, expected):
    verdict = compare_tensors("T", ArraySource("a", actual), ArraySource("e", expected))
    return verdict.passed


@pytest.mark.parametrize("mask", [-100, -1e4, -1e9, -1e20, np.finfo("f4").min, -np.inf])
@pytest.mark.parametrize("masked", [24, 4090])
def test_masks_do_not_move_atol(rng, mask, masked):
    expected = rng.normal(size=(300, 4096)).astype("f4")
    expected[:, :masked] += np.float32(mask)
    assert status_of(expected + np.float32(1e-6), expected) and not status_of(
        expected + np.float32(1e-3) * (expected > -50), expected
    )


def test_an_exploded_row_excuses_only_itself(rng):
    expected = rng.normal(size=(50, 64))
    expected[7] *= 1e9
    actual = expected.copy()
    actual[7] += 0.01
    assert status_of(actual, expected)
    actual[8, 0] += 1e-6
    assert not status_of(actual, expected)


def test_a_mostly_zero_tensor_has_its_own_scale():
    expected = np.zeros((3000, 1000), "f4")
    expected[np.arange(0, 3000, 50), 7] = np.linspace(0.5, 2, 60)
    assert status_of(expected + np.float32(1e-6), expected) and not status_of(expected + np.float32(1e-4), expected)


def test_fortran_order_gives_the_same_positions(rng):
    expected = np.asfortranarray(rng.normal(size=(700, 300, 2)))
    actual = expected.copy(order="F")
    actual[650, 3, 1] += 1
    np.save("a.npy", actual), np.save("e.npy", expected)
    assert "[650, 3, 1]" in cli("compare", "a.npy", "e.npy", status=1).out


@pytest.mark.parametrize(
    ("theirs", "status"),
    [
        ({"X@LOD0": [0, 1, 4]}, 0),
        ({"lengths": [1, 3]}, 0),
        ({"X_starts": [0, 1]}, 0),
        ({"X_lod": [0, 2, 4]}, 1),
        ({}, 1),
    ],
)
def test_lod_is_compared_however_it_is_stored(theirs, status):
    x = np.ones((4, 2), "f4")
    with h5py.File(save("e.h5", {"X": x}), "r+") as file:
        file["X"].attrs["lod"] = [0, 1, 4]
    Path("X").write_bytes(paddle_variable(x, [[0, 1, 4]]))
    for expected in ("e.h5", "X", save("e.npz", {"X": x, "X_lengths": [1, 3]})):
        cli("compare", save("a.npz", {"X": x, **theirs}), expected, status=status)


def test_repeated_rows_add_up_in_a_wide_type():
    save_file(
        {"W@GRAD": np.ones((4096, 2), arithmetic_dtype("bfloat16")), "W@GRAD@ROWS": np.full(4096, 1)}, "a.safetensors"
    )
    for total, status in ((4096, 0), (256, 1)):
        cli("compare", "a.safetensors", save("e.npz", {"W@GRAD": np.float32([[0, 0], [total, total]])}), status=status)


def test_folders_are_compared_whole():
    os.makedirs("e/deep")
    Path("e/deep/fc_0.w_0").write_bytes(paddle_variable(np.ones(3, "f4")))
    Path("e/notes.txt").write_text("no tensors in here")
    np.save("e/step.npy", [1])
    shutil.copytree("e", "a"), np.save("a/extra.npy", [1])
    out = cli("compare", "a", "e").out
    assert "2 of 2" in out and "passed over e/notes.txt" in out and "passed over a/extra.npy" in out
    Path("a/deep/fc_0.w_0").write_bytes(paddle_variable(np.zeros(3, "f4")))
    cli("compare", "a", "e", status=1), cli("compare", "a:step", "e:step")
    Path("e/cut.h5").write_bytes(b"")
    assert "cut.h5" in cli("compare", "a", "e", status=2).err


def test_only_a_masked_hit_may_be_minus_1e20():
    cli("inspect", save("in.h5", {"sampled_logits": [[1, -1e20]]}), "--check-finite")
    for tensors in ({"SampledLogits": [1e20]}, {"Logits": [-1e20]}):
        cli("inspect", save("in.h5", tensors), "--check-finite", status=1)


def test_members_are_searched_in_the_order_of_their_creation():
    with h5py.File("in.h5", "w", track_order=True) as file:
        file["z_first"], file["a_second"] = [np.nan], [np.nan]
    assert "z_first" in cli("inspect", "in.h5", "--check-finite", status=1).out
