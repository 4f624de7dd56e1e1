"""Matrix products in tiles."""

import numpy as np
import pytest
from helpers import LCE, assert_close

import opcli
from opcli.host import arithmetic_dtype
from opcli.kernels import blas, pair_products
from opcli.kernels.launch import HOST, Threads


@pytest.mark.parametrize("shape", [(40, 50, 30_001), (700, 900, 41), (3000, 1, 9000), (5, 7, 0), (0, 3, 4)])
@pytest.mark.parametrize("add", [False, True])
def test_a_product_is_right_and_the_same_on_any_threads(shape, add, rng):
    rows, columns, depth = shape
    a, b, before = (rng.standard_normal(size, "f4") for size in ((rows, depth), (columns, depth), (rows, columns)))
    results = [before.copy(), before.copy()]
    for threads, out in zip((1, 3), results, strict=True):
        Threads(threads).matmul(a, b, out, flip_b=True, add=add)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], a.astype("f8") @ b.T + (before if add else 0), atol=1e-5 * depth**0.5)


def test_only_a_deep_product_is_cut_along_its_depth():
    assert len(blas._tiles(256, 768, 50_000)[1]) > 1
    assert len(blas._tiles(50_000, 768, 256)[1]) == 1


@pytest.mark.parametrize(("rows", "width", "classes"), [(1, 2, 64), (7, 34, 65), (1031, 260, 200), (13, 8192, 130)])
def test_bfloat16_is_multiplied_in_pairs_as_exactly_as_in_float32(rows, width, classes, rng):
    x, w = (rng.standard_normal((count, width)).astype(arithmetic_dtype("bfloat16")) for count in (rows, classes))
    if not pair_products.can_multiply(HOST, x.dtype, w.dtype, width):
        pytest.skip("this processor multiplies bfloat16 as float32")
    w[3, 0], w[5, -1] = np.inf, np.nan
    one, many = (pair_products.logits(Threads(count), x, w) for count in (1, 3))
    np.testing.assert_allclose(one, x.astype("f8") @ w.astype("f8").T, 0, 3e-6 * width**0.5)
    np.testing.assert_array_equal(one, many)


@pytest.mark.parametrize("width", [24, 256])
def test_heads_in_bfloat16_equal_those_in_float32(width, rng, monkeypatch):
    monkeypatch.setattr(Threads, "panel_bytes", 1 << 17)
    sizes = {"X": 300, "W": 1000, "TargetX": 300, "TargetW": 1000}
    drawn = {
        name: rng.normal(0, 0.3, (rows, width)).astype(arithmetic_dtype("bfloat16")) for name, rows in sizes.items()
    }
    head = {"X": drawn["X"], "W": drawn["W"], "Label": np.arange(300)}
    for operator, tensors in (LCE, head), ("linear-kl-divergence", drawn):
        wide = {name: value.astype("f4") if name in sizes else value for name, value in tensors.items()}
        results = (
            opcli.run(operator, each, grad_ones=True, outputs=["Loss", "X@GRAD", "W@GRAD"]) for each in (tensors, wide)
        )
        assert_close(*results, slack=2)
