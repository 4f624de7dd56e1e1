"""What Paddle's own kernels take and give, beyond opcli's usual inputs and results."""

import numpy as np
import pytest
from helpers import POOL, SCE, SCORES, assert_close, log_softmax, refused, run, save
from inputs import layer

import opcli
from opcli.ops import find

PADDLE = {"compat": "paddle"}


@pytest.mark.parametrize(("theirs", "ours"), [("softmax_with_cross_entropy", SCE), ("cross_entropy2", "cross-entropy")])
def test_paddles_names_of_operators(theirs, ours):
    assert find(theirs) == (find(ours)[0], False)
    assert find(f"{theirs}_grad") == (find(ours)[0], True)


def test_a_logit_is_at_most_64_below_the_largest():
    tensors = {"Logits": np.array([[0.0, 100, -np.inf], [1e20, 0, 0], [1, 2, 3]]), "Label": [0, 1, 2]}
    names = "Loss", "Softmax", "Logits@GRAD", "LogSumExp"
    out = opcli.run(SCE, tensors, grad_ones=True, outputs=names, numeric_stable_mode=False, **PADDLE)
    floored = log_softmax([[-64, 0, -64], [0, -64, -64], [1, 2, 3]])
    np.testing.assert_allclose(out["Loss"][:, 0], -floored.diagonal())
    np.testing.assert_allclose(out["Softmax"], np.exp(floored))
    np.testing.assert_allclose(out["Logits@GRAD"], np.exp(floored) - np.eye(3), rtol=1e-12, atol=1e-27)
    assert out["LogSumExp"][0] == 100 and opcli.run(SCE, tensors)["Loss"][0] == 100


def test_softmax_is_given_for_rows_that_do_not_count():
    out = opcli.run(SCE, SCORES, outputs="Softmax", ignore_index=0)
    assert_close(out, {"Softmax": np.exp(log_softmax(SCORES["Logits"])).astype("f4")})


@pytest.mark.parametrize("shape", [(6,), (6, 1), (2, 3), (1, 2, 3, 1)])
def test_y_has_the_shape_of_the_labels(here, rng, shape):
    lead = shape[:-1] if shape[-1] == 1 else shape
    x, labels = rng.random((*lead, 4)) + 1, (np.arange(6) % 4).reshape(shape)
    picked = np.take_along_axis(x, labels.reshape(*lead, 1), -1)
    counts = labels.reshape(picked.shape) != 3
    expected = {"Y": np.where(counts, -np.log(picked), 0).reshape(shape), "MatchX": picked * counts}
    tensors = {"X": x, "Label": labels}
    assert_close(opcli.run("cross-entropy", tensors, outputs=expected, ignore_index=3, **PADDLE), expected)
    source = save("in.h5", tensors, {"ignore_index": 3})
    assert_close(run("cross-entropy", source, "--compat", "paddle", "--outputs", "Y,MatchX", "--memory", 1), expected)
    assert opcli.run("cross-entropy", tensors | {"X": x / 2}, shift=False)["Y"].shape == (*lead, 1)


def test_match_x_alone_checks_its_labels():
    with pytest.raises(opcli.InputError, match=r"Label\[1, 0\] is 2"):
        opcli.run("cross-entropy", {"X": np.full((2, 2), 0.5), "Label": [0, 2]}, outputs="MatchX")


@pytest.mark.parametrize("sparse", [False, True])
def test_a_trees_gradient_from_pre_out_alone(here, rng, in_parts, sparse):
    tensors = layer(rng, 9, 4, 40) | {"Label": rng.integers(0, 41, 9), "Out@GRAD": rng.normal(size=(9, 1))}
    options = {"num_classes": 41, "is_sparse": sparse, "remote_prefetch": True, "epmap": [], "trainer_id": 0, **PADDLE}
    names = "X@GRAD", "W@GRAD", "Bias@GRAD"
    expected = opcli.run("hsigmoid", tensors, grad=True, outputs=(*names, "PreOut"), **options)
    dump = {name: value for name, value in tensors.items() if name != "Bias"} | {"PreOut": expected.pop("PreOut")}
    assert_close(opcli.run("hsigmoid", dump, grad=True, outputs=names, **options), expected)
    assert "Bias@GRAD" not in opcli.run("hsigmoid", dump, grad=True, **options)
    args = "hsigmoid-grad", save("in.h5", dump, {"num_classes": 41, "is_sparse": sparse})
    assert_close(run(*args, "--compat", "paddle", "--outputs", ",".join(names), "--memory", 900), expected)
    refused(*args, saying="lost its Bias")
    dump["PreOut"][2, 1] = -1
    with pytest.raises(opcli.InputError, match=r"PreOut\[2, 1\] is -1.0, but a softplus"):
        opcli.run("hsigmoid", dump, grad=True, **options)


@pytest.mark.parametrize("pooltype", ["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"])
def test_a_pools_gradient_from_the_lod_alone(here, pooltype):
    stored = opcli.run("sequence-pool", POOL, pooltype=pooltype)
    given = {"Out@GRAD": stored.pop("Out"), **stored}
    expected = opcli.run("sequence-pool", POOL | given, grad=True, pooltype=pooltype)
    for lod in ({"X@LOD0": [0, 2, 3]}, {"lengths": [2, 1]}):
        assert_close(opcli.run("sequence-pool", given | lod, grad=True, pooltype=pooltype, **PADDLE), expected)
    args = "sequence-pool-grad", save("in.h5", given | lod, {"pooltype": pooltype})
    assert_close(run(*args, "--compat", "paddle"), expected)
    refused(*args, saying="needs X")


@pytest.mark.parametrize(
    ("tensors", "attrs", "words"),
    [
        ({"X@LOD0": [0, 2, 3]}, {"pooltype": "MAX"}, "needs X"),
        ({"X@LOD0": [0, 2, 3]}, {"normalize": True}, "needs X"),
        ({"starts": [0, 2]}, {}, "needs X"),
        ({}, {}, "needs X"),
        ({"X@LOD0": [0, 2, 1]}, {}, "never fall"),
    ],
)
def test_a_pools_gradient_that_needs_more(tensors, attrs, words):
    with pytest.raises(opcli.InputError, match=words):
        opcli.run("sequence-pool", tensors | {"Out@GRAD": np.ones((2, 2), "f4")}, grad=True, **attrs, **PADDLE)


def test_no_samples():
    out = opcli.run(
        "sample-logits",
        SCORES,
        grad_ones=True,
        outputs=["Samples", "SampledLogits", "Probabilities", "Logits@GRAD"],
        num_samples=0,
        **PADDLE,
    )
    assert out["Samples"].tolist() == [[2], [0], [3]] and not out["Probabilities"].any()
    assert (out["SampledLogits"] == np.float32(1e20)).all()
    np.testing.assert_array_equal(out["Logits@GRAD"], np.eye(4)[SCORES["Label"]])
    with pytest.raises(opcli.InputError, match="at least 1"):
        opcli.run("sample-logits", SCORES, num_samples=0)
