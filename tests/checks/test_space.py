"""The derived cases: opcli passes them, they cover what they claim to, and faults that hide at few sizes fail."""

from collections import defaultdict

import numpy as np
import pytest
from helpers import LCE, SCE, cli
from ports import planted

import opcli
from opcli import ops
from opcli.checks import sizes, traits
from opcli.checks.conformance import cases_of, derived_cases, suite
from opcli.checks.problem import Problem

POOL = "sequence-pool"
EVERY = pytest.mark.parametrize("operator", ops.operators(), ids=lambda operator: operator.name)


@pytest.mark.thorough
@EVERY
def test_opcli_passes_with_room_to_spare(operator):
    opcli.verify(operator.name, planted(operator.name), dtype="float32", extensions=True, loosen=1 / 3)


@EVERY
def test_names_differ_and_each_attribute_is_set_off_its_default(operator):
    names = [each.name.lower() for each in suite(operator)]
    assert len(set(names)) == len(names)
    values = defaultdict(set)
    for case in (*cases_of(operator), *derived_cases(operator)):
        for name, value in Problem(operator, case.tensors, case.attrs).settled().attrs.items():
            values[name].add(value)
    assert all(len(found) > 1 for found in values.values())
    for attribute in operator.attributes:
        if (
            attribute.type in (int, float)
            and attribute.least <= 0
            and attribute.name in values.keys() - {"num_samples"}
        ):
            assert (0 in values[attribute.name]) == (attribute.name != "num_classes"), attribute.name


@pytest.mark.parametrize("symbols", ["N", "NK", "BTD", "NDKE"])
def test_packed_sizes_have_each_axis_at_each_value(symbols):
    axes = dict.fromkeys(symbols, range(3, 5000))
    shapes = list(sizes.packed(axes, sizes.MAIN + sizes.FINE))
    for axis in symbols:
        assert {shape[axis] for shape in shapes} - {3} == set(sizes.MAIN + sizes.FINE) - {2}


def spoils(result, when, where=lambda t, values: ...):
    """A fault that adds to some entries of a result."""

    def after(t, attrs, out):
        if when(t, attrs):
            out[result][where(t, out[result])] += 1

    return {"after": after}


def longest(t):
    return np.diff(t["X@LOD0"]).max(initial=0)


def drops(name):
    return {"before": lambda t, attrs: attrs.get(name) == 0 and attrs.pop(name)}


FAULTS = {
    "an aligned width": (POOL, spoils("Out", lambda t, a: t["X"].shape[1] % 128 == 0 and a["pooltype"] == "LAST")),
    "a width of 4 but not 8": (POOL, spoils("Out", lambda t, a: t["X"].shape[1] % 8 == 4 and t["X"].shape[1] > 4)),
    "a grid's limit": (POOL, spoils("Out", lambda t, a: a["pooltype"] == "SQRT", lambda t, v: slice(65_535, None))),
    "long and wide": (POOL, spoils("Out", lambda t, a: longest(t) > 1024 and t["X"].shape[1] > 256)),
    "aligned in float64": (
        SCE,
        spoils("Loss", lambda t, a: t["Logits"].shape[1] % 32 == 0 and t["Logits"].itemsize == 8),
    ),
    "a masked first tile": (SCE, spoils("Loss", lambda t, a: np.isneginf(t["Logits"][:, :4096]).all(1).any())),
    "a masked last tile": (LCE, spoils("Loss", lambda t, a: "Bias" in t and np.isneginf(t["Bias"][-1024:]).all())),
    "NaN at the end": (POOL, spoils("MaxIndex", lambda t, a: a["pooltype"] == "MAX" and np.isnan(t["X"][4096:]).any())),
    "an ignore_index of 0": (SCE, drops("ignore_index")),
    "a seed of 0": ("sample-logits", drops("seed")),
    "a padding_idx of 0": ("embedding-pool", drops("padding_idx")),
    "an ignore_value of 0": ("shard-index", drops("ignore_value")),
    "integers as floats": ("shard-index", {"after": lambda t, a, out: out.update(Out=out["Out"] * 1.0)}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_few_sizes_or_values_fails(fault):
    """It is judged on the first case in which it changes the result."""
    operator, how = FAULTS[fault]
    types = ["float64"] if "float64" in fault else ["float32"]
    for each in suite(ops.find(operator)[0]):
        if each.dtype in (*types, "") and (not each.case.extension or "ignore_index" in each.name):
            problem = each.problem()
            given = problem.inputs(False), problem.settled().attrs
            right = planted(operator)(*given, "forward")
            wrong = planted(operator, **how)(*given, "forward")
            if any(wrong[n].tobytes() != right[n].tobytes() for n in right):
                with pytest.raises(AssertionError, match="wrong"):
                    opcli.verify(operator, planted(operator, **how), case=each.name, forward=True, extensions=True)
                return
    pytest.fail("no case shows it")


@pytest.mark.parametrize(
    ("when", "hint"),
    [
        (lambda t, a: t["X"].shape[1] % 16 == 0, "only where X has a multiple of 16 columns"),
        (lambda t, a: len(t["X"]) > 1024, "only where there are over 1,024 rows"),
        (lambda t, a: t["X"].itemsize == 8, "only where the type is float64"),
        (lambda t, a: len(t["X"]) > 1024 or t["X"].shape[1] > 1024, ""),
        (lambda t, a: len(t["X"]) == 2083, ""),
    ],
)
def test_a_hint_is_one_clear_condition_or_none(when, hint):
    with pytest.raises(AssertionError) as caught:
        opcli.verify("cross-entropy", planted("cross-entropy", **spoils("Y", when)), forward=True)
    assert str(caught.value).partition("It fails ")[2] == (hint and f"{hint}.")


def test_two_conditions_that_both_separate_give_no_hint():
    def cases(*rows):
        return [{"case": str(row), traits.DIRECTION: "grad", "{} rows": row[0], "{} columns": row[1]} for row in rows]

    failed = cases((10, 5), (11, 7), (13, 9))
    assert traits.in_common(failed, cases((3, 6), (5, 1))) == "only where over 5 rows"
    assert traits.in_common(failed, cases((3, 2), (5, 1))) == ""


@pytest.mark.parametrize(
    ("operator", "left_out"),
    [
        ("sample-logits", ["with-replacement-float32", "seed=0-float32", "plain-float64", "customized-float32"]),
        ("shard-index", ["beyond-32-bits", "no-rows"]),
        (POOL, ["sum-two-levels-float64", "sum-no-rows-float32"]),
        (SCE, ["repeated-labels-float32", "long-nan-float32"]),
    ],
)
def test_what_paddle_cannot_run_is_left_out(operator, left_out):
    plain = [each for each in suite(ops.find(operator)[0], compat=True) if not each.is_extension]
    kept = {each.name for each in plain if False in each.directions()}
    assert set(left_out) <= {each.name for each in plain} - kept and len(kept) > len(plain) / 3


@pytest.mark.thorough
def test_the_exported_cases_are_under_150_mb(here):
    cli("cases", "-o", "cases")
    assert sorted(path.name for path in (here / "cases").iterdir()) == [each.name for each in ops.operators()]
    assert sum(path.stat().st_size for path in here.rglob("*.h5")) < 150e6
