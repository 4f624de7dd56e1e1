"""Speed that can be counted without a card."""

import re
from functools import cache
from unittest import mock

import numpy as np
import pytest
from helpers import POOL
from ptx import counts
from ptx.runner import Runner
from ptx.stubs import installed

import opcli
from opcli.kernels.gpu import toolkit
from opcli.kernels.gpu.driver import Driver

MOST_LAUNCHES = {"embedding-pool": (2, 10), "hierarchical-sigmoid": (1, 6), "sampled-softmax-loss": (5, 14)}
"""Forward and gradient. The others have up to 4."""


@cache
def resources(ptx, capability):
    """The registers of a thread, and the bytes that it spills."""
    log = toolkit.link(ptx.encode(), capability).log
    return int(re.search(r"Used (\d+) registers", log)[1]), sum(map(int, re.findall(r"(\d+) bytes spill", log)))


@pytest.mark.parametrize(("operator", "workload"), counts.all_workloads(), ids=lambda each: each.name)
def test_a_workloads_counts_and_that_no_kernel_spills(operator, workload):
    with mock.patch.object(Driver, "load", autospec=True, side_effect=Driver.load) as load:
        repeated_calls = list(counts.count(operator, workload))
    for found in repeated_calls:
        assert found.setups == 0 and found.launches <= MOST_LAUNCHES.get(operator.name, (4, 4))[found.grad]
        assert found.waits <= 1 + (found.is_sparse or operator.name == "linear-cross-entropy")
        if operator.name in ("sequence-pool", "softmax-cross-entropy", "shard-index"):
            assert found.sectors <= 1.25
    assert load.call_args_list
    for (driver, kernel, variant, _), _ in load.call_args_list:
        for capability in (7, 5), (9, 0):
            driver.capability = capability
            assert resources(driver.ptx(kernel, variant).decode(), capability)[1] == 0, kernel


def ran(operator, tensors, capability=(9, 0), calls=1, **options):
    """The runner with the counts of the last call, and with as many multiprocessors as an H100."""
    with installed(Runner(capability=capability, processors=132)) as runner:
        placed = counts.on_card(tensors)
        for _ in range(calls):
            runner.counts.clear()
            opcli.run(operator, placed, device="gpu", **options)
    return runner


def test_small_float32_pooling_is_one_launch_of_64_registers():
    runner = ran("sequence-pool", {"X": np.ones((200, 64), "f4"), "X@LOD0": np.arange(0, 201, 10)}, calls=2)
    assert (runner.counts["launches"], runner.counts["waits"]) == (1, 1)
    assert resources(runner.loaded[0], (9, 0))[0] <= 64


def test_a_kernel_links_for_the_newest_cards():
    runner = ran("sequence-pool", POOL, (12, 0), pooltype="MAX")
    assert resources(runner.loaded[0], (12, 0))[1] == 0


@pytest.mark.parametrize("pooltype", ["SUM", "MAX"])
def test_no_thread_merges_many_pieces(pooltype):
    """14,000 pieces would be 437 for each thread of one warp. A piece has 128 rows."""
    x = np.ones((14_000 * 128, 1), "f4")
    runner = ran("sequence-pool", {"X": x, "X@LOD0": np.array([0, 5, len(x)])}, pooltype=pooltype)
    assert runner.machine.longest_walk < 200


def test_a_sparse_gradient_brings_only_the_count_of_its_rows_to_the_host(rng):
    tensors = {"W": np.ones((50_000, 4), "f4"), "Ids": rng.integers(0, 50_000, 9000), "Ids@LOD0": np.arange(0, 9001, 9)}
    runner = ran("embedding-pool", tensors, calls=2, grad=True, grad_ones=True, is_sparse=True)
    assert (runner.counts["bytes downloaded"], runner.counts["waits"]) == (8, 2)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("operator", "name", "attrs"),
    [("softmax-cross-entropy", "Logits", {"label_smoothing": 0.1}), ("cross-entropy", "X", {})],
)
def test_soft_labels_take_no_float64_for_an_entry(rng, operator, name, attrs, grad):
    def doubles(width):
        values = rng.dirichlet(np.ones(width), 2).astype("f4")
        options = {"grad": grad, "grad_ones": grad, "soft_label": True}
        return ran(operator, {name: values, "Label": values}, **options, **attrs).machine.doubles

    assert doubles(1 << 18) <= doubles(1 << 17)


@pytest.mark.parametrize(
    ("dtype", "capability", "factors"),
    [
        ("bfloat16", (9, 0), "bfloat16"),
        ("bfloat16", (7, 5), "float32"),
        ("float16", (7, 5), "float16"),
        ("float32", (9, 0), "float32"),
    ],
)
def test_16_bit_heads_are_multiplied_as_they_are(dtype, capability, factors):
    """The runner takes only float32 sums and results, and no TF32."""
    dtype = opcli.host.arithmetic_dtype(dtype)
    tensors = {"X": np.ones((8, 16), dtype), "W": np.ones((1003, 16), dtype), "Label": np.arange(8)}
    products = ran("linear-cross-entropy", tensors, capability, grad=True, grad_ones=True).products
    assert {kind for kind, *_ in products} == {factors}
    if factors != "float32":  # tensor cores want multiples of 8, so the last three classes go apart
        assert {size for _, *sizes in products for size in sizes} == {3, 8, 16, 1000}
