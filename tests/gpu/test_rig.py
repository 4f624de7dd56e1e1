"""The PTX runner catches planted faults."""

import re

import pytest
from helpers import assert_close
from ptx.runner import ORDERS, DeviceError, Runner
from ptx.stubs import installed

import opcli
from opcli import ops
from opcli.checks.conformance import Conformance, cases_of
from opcli.checks.reference import reference
from opcli.devices.gpu import Gpu
from opcli.kernels.gpu import driver
from opcli.kernels.gpu.card import open_card


def problem_of(operator, name):
    operator = ops.find(operator)[0]
    return Conformance(operator, next(case for case in cases_of(operator) if case.name == name), "float32").problem()


def is_right(problem, grad, runner, memory=None):
    try:
        with installed(runner):
            results = opcli.run(
                problem.operator.name, problem.inputs(grad), grad=grad, device="gpu", memory=memory, **problem.attrs
            )
        assert_close(results, reference(problem, grad), slack=10)
    except (AssertionError, opcli.InputError) as error:
        return str(error) if isinstance(error, DeviceError) else "wrong"
    return True


@pytest.mark.parametrize(
    ("operator", "case", "pattern", "replacement", "saying"),
    [
        ("softmax-cross-entropy", "many-classes", r"bar\.sync\s+0;", "", ": a r"),
        ("hsigmoid", "wide", r"bar\.warp\.sync\s+\S+;", "", ": a r"),
        (
            "sample-logits",
            "with-replacement",
            r"atom\.global\.add\.f32 (\S+), (\S+), (\S+);",
            r"ld.global.f32 \1, \2; add.f32 \1, \1, \3; st.global.f32 \2, \1;",
            "a race",
        ),
        ("cross-entropy", "plain", r"(st\.global\.f32\s+\[%rd\d+)\]", r"\1+52]", "out of bounds"),
    ],
    ids=["a lost block barrier", "a lost warp barrier", "a plain add", "a shifted store"],
)
def test_a_fault_in_a_kernel_is_caught(operator, case, pattern, replacement, saying):
    problem = problem_of(operator, case)
    assert is_right(problem, True, Runner()) is True
    assert saying in is_right(problem, True, Runner(edit=lambda ptx: re.sub(pattern, replacement, ptx)))


def in_every_order():
    problem = problem_of("sequence-pool", "sum-long")
    return [is_right(problem, False, Runner(order), memory="8K") for order in ORDERS]


def test_many_blocks_in_every_order_of_the_streams():
    assert in_every_order() == [True] * len(ORDERS)


@pytest.mark.parametrize("stream", ["kernels", "downloads"])
def test_a_lost_event_wait_is_caught(monkeypatch, stream):
    follow = driver.Driver.follow

    def forgetful(self, on, event):
        if on != getattr(open_card(), stream):
            follow(self, on, event)

    monkeypatch.setattr(driver.Driver, "follow", forgetful)
    assert in_every_order() != [True] * len(ORDERS)


def test_a_buffer_that_is_reused_too_soon_is_caught(monkeypatch):
    start = Gpu.start
    monkeypatch.setattr(Gpu, "start", lambda self, *args: (start(self, *args), self._in_flight[-1].clear())[0])
    assert in_every_order() != [True] * len(ORDERS)


def test_a_product_on_another_stream_is_caught(monkeypatch):
    problem = problem_of("linear-cross-entropy", "plain")
    assert [is_right(problem, True, Runner(order)) for order in ORDERS] == [True] * len(ORDERS)
    multiply = driver.Driver.multiply
    monkeypatch.setattr(driver.Driver, "multiply", lambda self, product, stream: multiply(self, product, 0))
    assert is_right(problem, True, Runner()) is not True
