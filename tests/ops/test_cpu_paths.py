"""The CPU's quick ways, on the inputs that make them give way to slower ones, and at sizes that threads share."""

import numpy as np
import pytest
from helpers import SCE

import opcli
from opcli.engine.call import caller
from opcli.host import arithmetic_dtype
from opcli.kernels import native, tiles
from opcli.kernels.primitives import load_strip, store_strip
from opcli.ops.case import offsets
from opcli.ops.sampled_softmax_loss import cpu as sampled_softmax_loss
from opcli.ops.sequence_pool import cpu as sequence_pool


def pool(x, lengths, pooltype="SUM", **options):
    return opcli.run("sequence-pool", {"X": x, "X@LOD0": offsets(lengths)}, pooltype=pooltype, **options)["Out"]


def copy_strip(i, x, column, out):
    store_strip(out, i, column, load_strip(x, i, column), i + 1)


@pytest.mark.parametrize("feature", [True, False])
def test_strips_cover_a_row_and_nothing_else(feature, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "has_feature", lambda name: feature)
        lanes_of = {width: tiles.strip_lanes.__wrapped__(width, 4) for width in range(1, 900)}
    for width, lanes in lanes_of.items():
        x = np.arange(3 * width, dtype="f4").reshape(3, width)
        out = np.full_like(x, -1)
        for column in range(0, width, lanes):
            native.call(copy_strip, 1, 2, (x, column, out), lanes)
        assert (out[1] == x[1]).all() and (out[::2] == -1).all(), width


@pytest.mark.parametrize(("width", "dtype"), [(3, "float32"), (75, "bfloat16"), (500, "float32")])
def test_a_sequence_has_the_same_bits_in_any_company(width, dtype, rng):
    lengths = np.array([*rng.geometric(1 / 30, 150), 0, 1, 128, 129])
    x = rng.standard_normal((lengths.sum(), width), "f4").astype(arithmetic_dtype(dtype))
    parts = np.split(x, lengths.cumsum()[:-1])
    together = pool(x, lengths, threads=3)
    np.testing.assert_allclose(together, [part.astype("f8").sum(0) for part in parts], atol=2e-5)
    np.testing.assert_array_equal(together, pool(x, lengths, threads=1))
    np.testing.assert_array_equal(together, [pool(part, [len(part)])[0] for part in parts])


@pytest.mark.parametrize("width", [1, 5, 20])
@pytest.mark.parametrize("length", [4, 200, 1_200_000])
def test_a_sum_does_not_overflow_on_the_way(width, length):
    x = np.full((2 * length, width), 3e38, "f4")
    x[length + length // 2 :] *= -1
    np.testing.assert_allclose(pool(x, [length, length], "AVERAGE"), [[3e38] * width, [0] * width], 1e-6, 1e32)
    assert pool(x, [length, length])[0].tolist() == [np.inf] * width


def test_a_long_sequence_is_found_wherever_it_lies():
    longest = sequence_pool.LONG * (sequence_pool.PIECE // 500)
    for before in (0, 1, longest - 1, longest, longest + 1):
        for after in (0, 1, longest):
            lengths = [before, longest + 1, after]
            assert pool(np.ones((sum(lengths), 500), "f4"), lengths)[:, -1].tolist() == lengths


def test_tiny_and_special_values_are_summed_exactly():
    x = np.float32([[1e-45, np.inf, np.inf, np.nan], [3e-45, 1, -np.inf, 1], [5, 6, 7, 8]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(pool(x, [2, 1]), [x[0] + x[1], x[2]])


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 9])
def test_narrow_rows_side_by_side(width, rng):
    lengths = np.arange(120, 200)
    x = rng.integers(-99, 99, (lengths.sum(), width)).astype("f4")
    np.testing.assert_array_equal(pool(x, lengths), np.add.reduceat(x, offsets(lengths)[:-1]))


@pytest.mark.parametrize("width", [6, 30, 100])
def test_what_lies_in_the_padding_changes_no_bit(width, rng):
    x = rng.standard_normal((300, 40, width), "f4")
    mask = rng.integers(0, 2, (300, 40))
    clean, spoilt = (
        opcli.run("sequence-pool", {"X": np.where(mask[..., None], x, np.float32(fill)), "Mask": mask})["Out"]
        for fill in (0, np.nan)
    )
    np.testing.assert_array_equal(clean, spoilt)
    np.testing.assert_allclose(clean, (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("classes", [2, 17, 64, 65, 5000])
def test_a_loss_keeps_its_digits_however_far_the_label_is_from_the_top(classes, rng):
    leads = np.tile([60, 20, 0, -20, -68, -69.5, -71, -90, -1e4, -1e30], 30)
    labels = rng.integers(0, classes, len(leads))
    logits = rng.standard_normal((len(leads), classes), "f4")
    logits[np.arange(len(leads)), labels] = leads
    others = logits.astype("f8") - leads.astype("f4")[:, None]
    others[np.arange(len(leads)), labels] = -np.inf
    expected = np.logaddexp(0, np.logaddexp.reduce(others, 1))
    one, many = (opcli.run(SCE, {"Logits": logits, "Label": labels}, threads=count)["Loss"] for count in (1, 3))
    np.testing.assert_allclose(one[:, 0], expected, 5e-6)
    np.testing.assert_array_equal(one, many)
    slopes = np.exp(others - expected[:, None]) * (leads > -1e20)[:, None]
    slopes[np.arange(len(leads)), labels] = np.expm1(-expected)
    one, many = (
        opcli.run(SCE, {"Logits": logits, "Label": labels}, grad_ones=True, threads=count)["Logits@GRAD"]
        for count in (1, 3)
    )
    np.testing.assert_allclose(one[leads > -1e20], slopes[leads > -1e20], 6e-6, 1e-37)
    np.testing.assert_array_equal(one, many)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_gradient_goes_past_the_cache_unchanged(dtype, rng):
    x = rng.standard_normal((4200, 2051), "f4").astype(arithmetic_dtype(dtype))
    jobs = {SCE: {"Logits": x, "Label": np.arange(4200) % 2051}, "sequence-pool": {"X": x, "lengths": [7] * 600}}
    for operator, tensors in jobs.items():
        whole, in_blocks = (
            caller(operator, grad_ones=True, narrows=True, memory=size)(tensors, {}) for size in (None, "8M")
        )
        assert all(whole[name].tobytes() == in_blocks[name].tobytes() for name in whole)


@pytest.mark.parametrize("width", [3, 8, 40])
def test_lookups_in_a_large_table_and_their_sparse_gradient(width, rng):
    w = rng.integers(-9, 9, (200_000, width)).astype("f4")
    ids = np.where(rng.random(30_000) < 0.3, 7, rng.integers(0, len(w), 30_000))
    bags = {"Ids": ids.reshape(-1, 2), "W": w}
    np.testing.assert_array_equal(opcli.run("embedding-pool", bags, pooltype="SUM")["Out"], w[ids[::2]] + w[ids[1::2]])
    dy = w[:15_000]
    expected = np.zeros_like(w)
    np.add.at(expected, ids, dy.repeat(2, 0))
    found = opcli.run("embedding-pool", bags | {"Out@GRAD": dy}, grad=True, pooltype="SUM", is_sparse=True, threads=3)
    np.testing.assert_array_equal(found["W@GRAD@ROWS"], np.unique(ids))
    np.testing.assert_array_equal(found["W@GRAD"], expected[np.unique(ids)])


@pytest.mark.parametrize("classes", [3, 100])
def test_logits_that_are_not_finite(classes):
    logits = np.zeros((5, classes), "f4")
    logits[:, :2] = [[-np.inf, 0], [0, np.inf], [0, np.nan], [np.nan, 0], [1, -np.inf]]
    losses = opcli.run(SCE, {"Logits": logits, "Label": np.zeros(5, int)})["Loss"][:, 0]
    np.testing.assert_allclose(losses, [np.inf, np.inf, np.nan, np.nan, np.log1p((classes - 2) / np.e)], 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_mean_of_ones_is_one(dtype):
    lengths = np.arange(1, 120)
    assert (pool(np.ones((lengths.sum(), 20), dtype), lengths, "AVERAGE") == 1).all()


@pytest.mark.parametrize("pooltype", ["SUM", "MAX"])
@pytest.mark.parametrize("changed", [[0, 9, 4, 8], [0, -5, 4, 8], [0, 4, 10**12, 8]])
def test_offsets_that_change_after_their_check_are_not_followed(pooltype, changed, monkeypatch):
    def checked_and_changed(levels, *args):
        return [np.array(changed)]

    monkeypatch.setattr("opcli.engine.call.held_levels", checked_and_changed)
    with pytest.raises(opcli.InputError, match="changed while it was read"):
        pool(np.ones((8, 3), "f4"), [2, 2, 4], pooltype)


@pytest.mark.parametrize(
    ("rows", "width", "samples", "dtype", "is_sparse"),
    [(1, 1, 1, "float32", False), (47, 0, 15, "float32", False), (5003, 37, 16, "bfloat16", True)],
)
def test_sampled_rows_in_lanes_equal_those_of_the_general_way(rows, width, samples, dtype, is_sparse, rng, monkeypatch):
    t = {"X": rng.normal(size=(rows, width)), "W": rng.normal(size=(90, width)), "Bias": rng.normal(size=90) * 9}
    t["Bias"][[1, 2]] = -np.inf, np.inf
    t["X"][3::5] = np.nan
    t = {name: value.astype(arithmetic_dtype(dtype)) for name, value in t.items()}
    t |= {"Labels": rng.integers(0, 90, rows).astype("i4"), "Loss@GRAD": rng.standard_normal((rows, 1), "f4")}
    t["Labels"][3::5] = -100
    options = {"num_samples": samples, "seed": 3, "is_sparse": is_sparse, "grad": True}
    options["outputs"] = "Loss", "X@GRAD", "W@GRAD", "Bias@GRAD"
    alone, shared = (opcli.run("sampled-softmax-loss", t, threads=count, **options) for count in (1, 3))
    monkeypatch.setattr(sampled_softmax_loss, "MOST_SAMPLES", 0)
    caller.cache_clear()
    general = opcli.run("sampled-softmax-loss", t, **options)
    caller.cache_clear()
    for name, expected in general.items():
        assert alone[name].tobytes() == shared[name].tobytes(), name
        np.testing.assert_allclose(alone[name], expected, 1e-4, 1e-4, equal_nan=False, err_msg=name)
