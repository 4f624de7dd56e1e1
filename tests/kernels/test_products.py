"""Matrix products in tiles."""

import numpy as np
import pytest

from opcli.kernels import blas
from opcli.kernels.launch import Threads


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
