"""A program comes from shapes and types alone, and serves any number of rows."""

import pickle

import numpy as np
import pytest
from helpers import operators_on

from opcli import ops
from opcli.checks.conformance import Conformance, cases_of
from opcli.engine.plan.compiler import Options, compile_program
from opcli.ops.specs import Spec


def compiled(name, shapes, levels=(), attrs=(), **options):
    operator = ops.find(name)[0]
    specs = {
        key: Spec(key, shape, np.dtype("i8" if key in ("Label", "Mask") else "f2")) for key, shape in shapes.items()
    }
    defaults = {attribute.name: attribute.default for attribute in operator.attributes}
    return compile_program(operator, specs, Options(defaults | dict(attrs), frozenset(attrs), **options), levels), specs


def test_the_shapes_of_results_need_no_data():
    shapes = {"X": (2**20, 2**9, 64), "W": (10**9, 64), "Label": (2**20, 2**9)}
    program, specs = compiled("linear-cross-entropy", shapes, attrs={"shift": True}, grad=True, grad_ones=True)
    assert program.measure(specs, None) == ((2**20, 2**9), 2**29, 2**20)
    assert {name: (slot.shape, slot.dtype) for name, slot in program.outputs.items()} == {
        "X@GRAD": ((64,), "f4"),
        "W@GRAD": ((10**9, 64), "f4"),
    }


def test_the_guards_pass_other_row_counts_and_nothing_else():
    program, _ = compiled("softmax-cross-entropy", {"Logits": (5, 7), "Label": (5,)})

    def measured(logits, label):
        return program.measure({"Logits": np.empty(logits), "Label": np.empty(label)}, None)

    assert measured((90, 7), (90,)) == ((90,), 90, 1)
    assert not any(
        measured(*shapes) for shapes in [((90, 8), (90,)), ((90, 7), (89,)), ((9, 9, 7), (9, 9)), ((7,), ())]
    )


def test_missing_steps_are_nodes():
    shapes = {"X": (4, 9, 3), "Mask": (4, 9)}
    program, _ = compiled("sequence-pool", shapes, attrs={"pooltype": "MAX"}, grad=True, grad_ones=True)
    assert [line.split("(")[0].strip() for line in str(program).splitlines()[1:]] == [
        "X [N0, N1, 3]",
        "Mask [N0, N1]",
        *("Census", "Forward", "Ones", "Gradient"),
    ]


@pytest.mark.parametrize("operator", operators_on("cpu"), ids=lambda operator: operator.name)
def test_a_program_can_be_pickled(operator):
    problem = Conformance(operator, cases_of(operator)[0], "float32").problem()
    program = problem.bound(bool(operator.differentiated)).program
    assert pickle.loads(pickle.dumps(program)) == program
