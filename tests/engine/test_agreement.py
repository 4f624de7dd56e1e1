"""Cold calls, warm calls, files and any block size give the same results and the same refusals."""

import re
import warnings

import numpy as np
import pytest
from helpers import assert_close, cli, load, operators_on, save
from hypothesis import given, settings
from hypothesis import strategies as st

import opcli
from opcli.checks.conformance import Conformance, cases_of, directions, is_small
from opcli.engine import call
from opcli.ops.tensors import Kind, Role

pytestmark = pytest.mark.usefixtures("here", "dirty_buffers")


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def with_entry(array, rng, values):
    value = values[rng.integers(len(values))]
    changed = array.astype(np.result_type(array, np.asarray(value)))
    if changed.size:
        changed.flat[rng.integers(changed.size)] = value
    return changed


ANY = [
    lambda array, rng: np.array(array, order="F"),
    lambda array, rng: array.astype(array.dtype.newbyteorder()),
    lambda array, rng: unaligned(array),
    lambda array, rng: array[:-1],
    lambda array, rng: array[..., :0],
    lambda array, rng: array[..., None],
    lambda array, rng: array.T,
    lambda array, rng: None,
]
INTEGER = [
    lambda array, rng: array.tolist() if array.size else array,
    lambda array, rng: array.astype("i4"),
    lambda array, rng: array.astype("f8"),
    *[lambda array, rng: with_entry(array, rng, [-7, -100, 0, 1, 2, 10**6, 0.5])] * 4,
]


def fewer_rows(operator, tensors, count):
    """The first rows, in sequences of the same number."""
    by_rows = {tensor.name for tensor in operator.reads(bool(operator.differentiated)) if tensor.role is Role.ROW}
    last_level = max((name for name in tensors if "@LOD" in name), default=None)
    return {
        name: value[:count] if name in by_rows else np.minimum(value, count) if name == last_level else value
        for name, value in tensors.items()
    }


def varied(problem, grad, rng):
    """The problem's tensors and attributes, in another spelling or with one thing wrong."""
    operator, tensors, attrs = problem.operator, problem.inputs(grad), dict(problem.attrs)
    if rng.random() < 0.5:
        tensors = fewer_rows(operator, tensors, rng.integers(5))
    if rng.random() < 0.7:
        name = rng.choice(list(tensors))
        changes = ANY + INTEGER * (tensors[name].dtype.kind == "i")
        tensors[name] = changes[rng.integers(len(changes))](tensors[name], rng)
    extra = rng.integers(8)
    if extra == 0:
        tensors["label_smoothing"] = rng.choice([0.0, 0.1])
    elif extra == 1 and isinstance(tensors.get("W"), np.ndarray):
        tensors["lm_head.bias"] = [None, np.ones(len(tensors["W"])), np.ones(999)][rng.integers(3)]
    elif extra == 2 and operator.pools:
        (attrs if rng.random() < 0.5 else tensors)["pad_value"] = float(rng.choice([0.0, -0.0, 2]))
    return tensors, attrs


def respelt(tensors, form):
    """With a LoD of one level as lengths or as starts."""
    levels = [name for name in tensors if "@LOD" in name]
    if form == "offsets" or len(levels) != 1 or np.ndim(tensors[levels[0]]) != 1:
        return tensors
    offsets = np.asarray(tensors[levels[0]])
    others = {name: value for name, value in tensors.items() if name not in levels}
    return others | {form: np.diff(offsets) if form == "lengths" else offsets[:-1]}


def outcome(operator, tensors, **arguments):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", opcli.UnusedWarning)
        try:
            return opcli.run(operator.name, tensors, **arguments), [str(each.message) for each in warned]
        except opcli.InputError as error:
            return error, []


def exactly(found):
    results, warned = found
    if isinstance(results, Exception):
        return str(results)
    return [(name, value.dtype, value.shape, value.tobytes()) for name, value in results.items()], warned


def from_a_file(operator, tensors, attrs, grad, memory, status):
    source = save("in.npz", {name: value for name, value in tensors.items() if value is not None})
    flags = [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in ((name.replace("_", "-"), value) for name, value in attrs.items())
    ]
    return cli(
        "run", operator.name, source, *flags, *["--grad"] * grad, "--memory", memory, "-o", "out.h5", status=status
    )


def assert_same_refusal(error, printed):
    """But for the file's name. What is missing has other fixes in a file."""
    text = re.sub(r"opcli: |in\.npz: ", "", printed).replace("in.npz", "the input")
    cause = re.split(r"\. |\n", error.for_command_line())[0]
    assert text.startswith(cause)


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), form=st.sampled_from(["offsets", "lengths", "starts"]))
def test_every_way_to_run_a_job_agrees(operator, seed, form):
    rng = np.random.default_rng(seed)
    case = rng.choice([case for case in cases_of(operator) if is_small(case)])
    dtype = "float64" if any(tensor.kind is Kind.FLOAT for tensor in operator.outputs) else ""
    problem, grad = Conformance(operator, case, dtype).problem(), bool(rng.choice(directions(operator)))
    jobs = [(problem.inputs(grad), problem.attrs), *(varied(problem, grad, rng) for _ in range(5))]
    jobs = [(respelt(tensors, form), attrs) for tensors, attrs in jobs]
    warm = [outcome(operator, tensors, grad=grad, **attrs) for tensors, attrs in jobs * 2]
    for number, (tensors, attrs) in enumerate(jobs):
        call.caller.cache_clear()
        cold = outcome(operator, tensors, grad=grad, **attrs)
        assert exactly(warm[number]) == exactly(warm[number + len(jobs)]) == exactly(cold)
        memory = int(rng.choice([1, 700, 5000]))
        in_blocks = outcome(operator, tensors, grad=grad, memory=memory, **attrs)
        is_refused = isinstance(cold[0], Exception)
        ran = from_a_file(operator, tensors, attrs, grad, memory, 2 * is_refused)
        if is_refused:
            assert exactly(in_blocks) == exactly(cold)
            assert_same_refusal(cold[0], ran.err)
        else:
            for results in (in_blocks[0], load("out.h5")):
                assert results.keys() == cold[0].keys()
                assert_close(results, cold[0], slack=100)
