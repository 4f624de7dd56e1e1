"""The figures of a loss's report are the same for any blocks, over a batch, on a cluster and after resuming."""

import numpy as np
import pytest
from helpers import SCE, cli, save
from hypothesis import given, settings
from hypothesis import strategies as st

import opcli
from opcli import ops
from opcli.ops.totals import Loss

pytestmark = pytest.mark.usefixtures("here")
KL = "kl-divergence"


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 3000))
def test_percentiles_merge_and_are_within_half_a_percent(seed, count):
    rng = np.random.default_rng(seed)
    values = np.exp(rng.normal(size=count) * rng.choice([0.01, 3, 30])) * (rng.random(count) < rng.choice([0.4, 1]))
    parts = np.array_split(values, rng.integers(1, 6))
    total = sum((Loss.of(ops.find(KL)[0], {"Loss": part}, 0, (count,)) for part in parts), Loss(rows=count)).figures()
    found = [total[name] for name in ("median", "p99", "p999", "max")]
    np.testing.assert_allclose(found, np.quantile(values, [0.5, 0.99, 0.999, 1]), 5e-3)


@pytest.mark.parametrize(
    ("values", "median", "largest"),
    [([1, 1, np.inf], 1, np.inf), ([np.inf] * 3, np.inf, np.inf), ([1, 1, np.nan], np.nan, np.nan)],
)
def test_percentiles_of_values_that_are_not_finite(values, median, largest):
    total = (Loss(rows=3) + Loss.of(ops.find(KL)[0], {"Loss": np.array(values)}, 0, (3,))).figures()
    np.testing.assert_allclose([total["median"], total["max"]], [median, largest], 5e-3)


def expected_figures(operator, tensors):
    counts = tensors["Mask"]
    results = opcli.run(operator, tensors, shift=False, **({"metrics": True} if operator == SCE else {}))
    losses = results["Loss"][counts]
    figures = {"rows": counts.sum(), "mean": losses.mean(), "standard_error": losses.std(ddof=1) / counts.sum() ** 0.5}
    if operator == KL:
        return figures | {"same_top": results["SameTop"][counts].mean(), "p99": np.quantile(losses, 0.99)}
    ranks = results["Rank"][counts]
    return figures | {
        "top1": (ranks < 1).mean(),
        "top5": (ranks < 5).mean(),
        "entropy": results["Entropy"][counts].mean(),
    }


@pytest.mark.parametrize("operator", [SCE, KL])
@pytest.mark.parametrize("output_format", ["h5", "safetensors", "parquet"])
def test_every_way_to_a_total(rng, operator, output_format):
    logits = rng.normal(size=(6, 50, 9))
    other = (
        {"Label": rng.integers(0, 9, (6, 50))}
        if operator == SCE
        else {"TargetLogits": logits + rng.normal(size=logits.shape)}
    )
    tensors = {"Logits": logits, "Mask": rng.random((6, 50)) < 0.7} | other
    sources = [
        save(f"{n}.h5", {name: value[part] for name, value in tensors.items()})
        for n, part in enumerate([slice(1), slice(1, 6)])
    ]
    args = "run", operator, *sources, "--no-shift", *["--metrics"] * (operator == SCE), "--memory", "8K", "--json"
    written = "-o", "out", "--output-format", output_format
    first = ["--workers", 2] if (operator, output_format) == (KL, "parquet") else []
    totals = [
        cli(*args, *more).lines[-1]["total"] for more in ([*written, *first], [*written, "--resume"], ["--no-output"])
    ]
    assert [total["up_to_date"] for total in totals] == [0, 2, 0]
    for total in totals:
        assert ("perplexity" in total) == (operator == SCE)
        for name, value in expected_figures(operator, tensors).items():
            assert total[name] == pytest.approx(value, 5e-3 if name == "p99" else 1e-9), name
    assert ("top5" if operator == SCE else "same top") in cli(*args[:-1], "--no-output").out
