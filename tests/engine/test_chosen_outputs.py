"""`--outputs` and `outputs=`: what is named is right, and nothing else is computed or written."""

import numpy as np
import pytest
from helpers import HEAD, POOL, SCE, SCORES, W, assert_close, call, cli, conformance_runs, load, refused, run, save

import opcli
from opcli.checks.conformance import directions, is_small
from opcli.checks.reference import reference
from opcli.engine.run import blocks
from opcli.kernels.launch import Threads

pytestmark = pytest.mark.usefixtures("here", "dirty_buffers")
CASES = conformance_runs(keep=lambda each: each.dtype in ("", "float64") and is_small(each.case) and not each.compat)


def owner(name):
    """The result that a LoD or a sparse gradient's part belongs to."""
    return name.partition("@LOD")[0].removesuffix("@ROWS").removesuffix("@HEIGHT")


@pytest.mark.parametrize("each", list(CASES))
def test_any_choice_of_results(each):
    problem, grad = each.problem(), directions(each.operator)[-1]
    everything = reference(problem, False) | reference(problem, grad)
    names = sorted(set(map(owner, everything)))
    rng = np.random.default_rng(list(each.name.encode()))
    for count, memory in ((1, None), (2, 600), (len(names), None), (len(names), 600)):
        chosen = list(rng.permutation(names)[:count])
        results = call(problem, grad, problem.inputs(grad), outputs=chosen, memory=memory)
        expected = {name: value for name, value in everything.items() if owner(name) in chosen}
        assert results.keys() == expected.keys()
        assert_close(results, expected, slack=1000)


def test_a_loss_and_its_gradients_take_one_read_and_three_products(rng, monkeypatch):
    read, read_rows, operations, matmul = [], blocks.read_rows, [], Threads.matmul

    def counted_read(bound, name, rows, *more):
        read.extend(rows if name == "X" else ())
        return read_rows(bound, name, rows, *more)

    def counted_product(self, a, b, out, **how):
        operations.append(out.size * a.shape[0 if how.get("flip_a") else 1])
        matmul(self, a, b, out, **how)

    monkeypatch.setattr(blocks, "read_rows", counted_read)
    monkeypatch.setattr(Threads, "matmul", counted_product)
    source = save("in.h5", {"X": rng.normal(size=(50, 4)), "W": rng.normal(size=(7, 4)), "Label": [1] * 50})
    args = "linear-cross-entropy", source, "--grad-ones", "--outputs", "loss,x_grad,W@GRAD", "--memory", 4000, "--json"
    report = cli("run", *args).json
    assert report["blocks"] > 1 and read == list(range(50)) and sum(operations) == 3 * 50 * 4 * 7
    assert report["loss"]["sum"] == pytest.approx(load(report["output"])["Loss"].sum())


@pytest.mark.parametrize(
    ("outputs", "saying"),
    [
        ("Softmin", ["no result 'Softmin'", "It has Loss"]),
        ("", "no result ''"),
        ("Logits@GRAD", "give --grad"),
        ("SequenceLoss", "has no SequenceLoss"),
    ],
)
def test_a_result_that_the_job_lacks(outputs, saying):
    refused(SCE, save("in.npz", SCORES), "--outputs", outputs, saying=saying)


def test_a_stored_result_is_not_passed_off_as_computed():
    source = save("in.npz", POOL | {"MaxIndex": [[0, 0], [2, 2]]}, {"pooltype": "MAX"})
    args = "sequence-pool", source, "--grad-ones", "--outputs", "MaxIndex,X@GRAD"
    refused(*args, saying="--ignore MaxIndex")
    assert run(*args, "--ignore", "MaxIndex")["MaxIndex"].tolist() == [[1, 1], [2, 2]]


def test_resume_redoes_an_output_with_other_results():
    args = "run", "linear-cross-entropy", save("in.npz", HEAD | {"W": W}), "--grad-ones", "--resume", "--json"
    statuses = [cli(*args, "--outputs", names).json["status"] for names in ("X@GRAD", "x_grad", "W@GRAD")]
    assert statuses == ["done", "up to date", "done"]


def test_one_name_needs_no_list():
    assert list(opcli.run("sequence-pool", POOL, pooltype="MAX", outputs="max_index")) == ["MaxIndex"]
