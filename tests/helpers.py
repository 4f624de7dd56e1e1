"""Ways to drive opcli and to judge its results that owe nothing to its own `compare`."""

import contextlib
import io
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import h5py
import numpy as np
import pytest

import opcli
from opcli import ops
from opcli.checks.conformance import Conformance, cases_of, directions, in_types, random_cases, refusals_of
from opcli.checks.reference import reference, result_type
from opcli.checks.rounding import tolerances
from opcli.cli import invoke
from opcli.cli.console import console
from opcli.engine.call import caller
from opcli.ops.case import Case, offsets
from opcli.ops.sequence_pool.cases import POOLTYPES
from opcli.ops.tensors import Role

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "sample_data"
COMMAND = [sys.executable, "-m", "opcli"]
POOL = {"X": np.float32([[1, 2], [3, 4], [5, 9]]), "X@LOD0": np.array([0, 2, 3])}
FAULTY = {
    "hierarchical-sigmoid": "uneven-tree.*|clipped|custom-tree",
    "sequence-pool": "max-nan.*",
    "cross-entropy": "plain-padded",
    "softmax-cross-entropy": "soft|large-logits|masked",
}
POOLED = [[2, 3], [5, 9]]
SCE = "softmax-cross-entropy"
LCE = "linear-cross-entropy"
SCORES = {"Logits": np.float32([[0, 1, 4, 2], [3, 0, 1, 0.5], [1, 1, 0, 5]]), "Label": np.array([2, 0, 3])}
HEAD = {"X": np.float32([[1, 2], [3, 4]]), "Label": np.array([1, 4])}
W = np.arange(12, dtype="f4").reshape(6, 2) / 10


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    @property
    def json(self):
        (only,) = self.lines
        return only


def cli(*args, status=0, columns=200):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    console.cache_clear()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ, COLUMNS=str(columns)),
    ):
        ran = Ran(invoke([str(arg) for arg in args]), out.getvalue(), err.getvalue())
    assert ran.status == status and "failed:" not in ran.err.replace("connection failed", ""), ran.out + ran.err
    return ran


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in extra.items()}}


def spawn(*args, env=None, **options):
    """The command line, as a process."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, args)], env=environment(**env or {}), **pipes, **options)


def finish(process, status=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == status and "Traceback" not in err, out + err
    return Ran(status, out, err)


def save(name, tensors, attrs=None, **options):
    path = Path(name)
    if path.suffix == ".npz":
        np.savez(path, **tensors, **attrs or {})
        return path
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs or {})
        for key, value in tensors.items():
            file.create_dataset(key, data=value, **options)
    return path


def batches(count, rng, rows=3):
    save("model.h5", {"W": rng.normal(size=(9, 4))}, {"num_classes": 10}, compression="gzip")
    return [
        save(f"b{i}.npz", {"X": rng.normal(size=(rows + i, 4)), "Label": rng.integers(0, 10, rows + i)})
        for i in range(count)
    ]


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def unwritten(name, rows, width, **others):
    """A file of any size that takes no room."""
    with h5py.File(save(name, others), "r+") as file:
        file.create_dataset("X", (rows, width), "f4")[-1, -1] = 1
    return name


def load(name, group="/"):
    if Path(name).suffix == ".npz":
        with np.load(name) as file:
            return {key: file[key] for key in str(file["opcli_tensors"]).split(",")}
    with h5py.File(name) as file:
        return {key: item[()] for key, item in file[group].items() if isinstance(item, h5py.Dataset)}


def run(*args, to="out.h5"):
    cli("run", *args, "-o", to)
    return load(to)


def refused(*args, saying):
    """`opcli run` says each of these things, and leaves the folder as it was."""
    before = set(os.listdir())
    ran = cli("run", *args, "-o", "refused.h5", status=2)
    for words in [saying] if isinstance(saying, str) else saying:
        assert words in ran.err, ran.err
    assert ran.out == "" and set(os.listdir()) == before
    return ran.err


def assert_close(actual, expected, slack=1):
    """Every expected tensor, with its shape and type."""
    for name, want in expected.items():
        got = np.asarray(actual[name])
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        if want.dtype.kind == "f":
            rtol = slack * (1e-5 if any(each.dtype == np.float32 for each in expected.values()) else 1e-12)
            ordinary = np.abs(want[np.abs(want) < 1e17])
            np.testing.assert_allclose(got, want, rtol, rtol / 4 * ordinary.max(initial=0), err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, name)


def log_softmax(logits):
    logits = np.asarray(logits, "f8")
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def token_losses(logits, labels):
    return -np.take_along_axis(log_softmax(logits), np.asarray(labels)[..., None], -1)[..., 0]


def assert_metrics(results, logits, labels, rtol):
    """Against a stable sort of the logits, which must be exact in the job's own type."""
    counts = labels != -100
    order = np.argsort(-logits, -1, kind="stable")
    logs = log_softmax(logits)
    with np.errstate(invalid="ignore"):
        entropy = -np.where(logs > -np.inf, np.exp(logs) * logs, 0).sum(-1)
    floats = {"Entropy": entropy, "LogSumExp": np.logaddexp.reduce(logits.astype("f8"), -1)}
    for name, values in (floats | {"Loss": token_losses(logits, labels * counts)}).items():
        np.testing.assert_allclose(
            np.asarray(results[name])[..., 0], np.where(counts, values, 0), rtol, rtol, err_msg=name
        )
    ranks = np.where(counts, (order == labels[..., None]).argmax(-1), -1)
    np.testing.assert_array_equal(np.asarray(results["Prediction"])[..., 0], np.where(counts, order[..., 0], -1))
    np.testing.assert_array_equal(np.asarray(results["Rank"])[..., 0], ranks)
    np.testing.assert_array_equal(np.asarray(results["SequenceCorrect"])[:, 0], (ranks == 0).sum(1))


def scored_head(rng, classes, dtype="f4"):
    """A head of small whole numbers, whose logits are exact, often tied and partly masked; and those logits."""
    x, w = rng.integers(-2, 3, (2, 5, 6)).astype(dtype), rng.integers(-2, 3, (classes, 6)).astype(dtype)
    bias = np.where(np.arange(classes) < classes * rng.choice([0, 0.6]) - 1, -np.inf, 0).astype(dtype)
    logits = x @ w.T + bias
    labels = np.where(rng.random((2, 5)) < 0.5, logits.argmax(-1), rng.integers(classes * 3 // 5, classes, (2, 5)))
    return {"X": x, "W": w, "Bias": bias, "Label": np.where(rng.random((2, 5)) < 0.2, -100, labels)}, logits


def operators_on(module):
    return [operator for operator in ops.operators() if operator.passes(module)]


def pooling_paths():
    """For each pooltype, the widths and counts at which the kernels change their way."""
    rng = np.random.default_rng(0)
    shapes = {
        "narrow": ([2, 40, 21, 1], 3),
        "wide": ([1, 4, 2], 67),
        "very-wide": ([3, 1, 2], 1100),
        "many-sequences": (rng.integers(0, 4, 1100), 2),
    }
    for pooltype, (name, (lengths, width)) in itertools.product(POOLTYPES, shapes.items()):
        tensors = {"X": rng.normal(size=(sum(lengths), width)), "X@LOD0": offsets(lengths)}
        yield Case(f"{pooltype.lower()}-{name}", tensors, {"pooltype": pooltype})


def conformance_runs(module="cpu", keep=lambda each: True):
    """Each listed case in each type, and under --compat where Paddle's results can differ."""
    for operator in operators_on(module):
        cases = [*cases_of(operator), *(pooling_paths() if operator.name == "sequence-pool" else ())]
        runs = [each for case in cases for each in in_types(operator, case, (), False)]
        for case in cases_of(operator, True):
            if case.compat_only or re.fullmatch(FAULTY.get(operator.name, ""), case.name):
                runs += in_types(operator, case, ["float32"], True)
        for each in filter(keep, runs):
            yield pytest.param(each, id=f"{operator.name}:{each.name}{':compat' * each.compat}")


def assert_conforms(problem, grad, actual, rounds=False):
    """The reference's tensors and no others, each entry within a third of what a port is allowed.

    16-bit inputs get no more than float32 ones, unless a kernel `rounds` to 16 bits.
    """
    expected = reference(problem, grad)
    allowed = tolerances(problem.as_type("float32") if result_type(problem) == "f4" and not rounds else problem, grad)
    assert set(actual) == set(expected)
    for name, want in expected.items():
        got = np.asarray(actual[name])
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        with np.errstate(all="ignore"):
            close = np.abs(got - want) <= allowed[name] / 3 if name in allowed else False
        wrong = np.argwhere(~(close | (got == want) | ((got != got) & (want != want))))
        assert not len(wrong), (
            f"{name}{wrong[0]} is {got[tuple(wrong[0])]}, not {want[tuple(wrong[0])]}, of {len(wrong)}"
        )


def call(problem, grad, tensors, **options):
    compat = "paddle" if problem.compat else None
    return opcli.run(problem.operator.name, tensors, grad=grad, compat=compat, **problem.attrs, **options)


def assert_narrow_gradients(problem, device="cpu", **options):
    """A gradient in its input's 16-bit type is the float32 one, rounded once."""
    wide, narrow = (
        caller(problem.operator.name, grad=True, narrows=narrows, device=device, **options)(
            problem.tensors, problem.attrs
        )
        for narrows in (False, True)
    )
    for tensor in (t for t in problem.operator.inputs if t.name + "@GRAD" in wide and t.role is not Role.TILED):
        dtype = problem.tensors[tensor.name].dtype
        found = narrow[tensor.name + "@GRAD"]
        with np.errstate(over="ignore"):
            expected = wide[tensor.name + "@GRAD"].astype(dtype)
        assert found.dtype.name == expected.dtype.name
        np.testing.assert_array_equal(found.view(dtype).astype("f4"), expected.astype("f4"), tensor.name)


def assert_random_cases_conform(operator, **options):
    for case in itertools.islice(random_cases(operator), 15):
        problem = Conformance(operator, case, "float32").problem()
        for grad in directions(operator):
            assert_conforms(problem, grad, call(problem, grad, problem.inputs(grad), **options))


def assert_refused(operator, refusal, **options):
    ones = refusal.grad and not any(name.endswith("@GRAD") for name in refusal.tensors)
    with pytest.raises(opcli.InputError) as caught:
        opcli.run(operator, refusal.tensors, grad=refusal.grad, grad_ones=ones, **refusal.attrs, **options)
    assert refusal.words in str(caught.value) and "--" not in str(caught.value)


def refusal_runs(module="cpu"):
    for operator in operators_on(module):
        for each in refusals_of(operator):
            yield pytest.param(operator.name, each, id=f"{operator.name}:{each.words}{':grad' * each.grad}")


def recorded_runs():
    """The results of Paddle 1.8.5, of float64 autograd where Paddle is wrong, and of a model's own library."""
    for path in sorted([*(ROOT / "tests" / "recorded").glob("*.h5"), *SAMPLES.glob("*.h5")]):
        with h5py.File(path) as file:
            for source in sorted({"paddle", "exact", "library"} & set(file)):
                for direction in file[source]:
                    flags = ["--grad"] * (direction == "grad") + ["--compat", "paddle"] * (
                        source == "paddle" and ("exact" in file or "needs_compat" in file.attrs)
                    )
                    group = f"{source}/{direction}"
                    yield pytest.param(path, [file.attrs["operator"], path, *flags], group, id=f"{path.stem}:{group}")


def assert_recorded(actual, path, group):
    expected = load(path, group)
    # Paddle rounds the sampler's probabilities to float32, and cancels in float32 losses.
    single = any(value.dtype == np.float32 for value in expected.values())
    assert_close(actual, expected, 4 if single else 1e6 if "Probabilities" in expected else 40)


def survives_damage(*paths, trials):
    """Each damaged copy of these files is read or refused, in a process with little memory and time."""
    command = [sys.executable, ROOT / "tests" / "fuzz.py", str(trials), *paths]
    done = subprocess.run(command, env=environment(OPENBLAS_NUM_THREADS=1), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    return json.loads(done.stdout.splitlines()[-1])
