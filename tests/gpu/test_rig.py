"""The PTX runner catches planted faults; and what it counts stays within the targets."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_check import missed_aims
from helpers import POOL, POOLED, ROOT, assert_close, environment, finish, load, save, spawn
from ptx import counts
from ptx.runner import ORDERS, DeviceError, Runner
from ptx.stubs import installed

import opcli
from opcli import ops
from opcli.checks.conformance import Conformance, cases_of
from opcli.checks.reference import reference
from opcli.devices.gpu import Gpu
from opcli.kernels.gpu import driver
from opcli.kernels.gpu.card import open_card
from opcli.kernels.gpu.launch import launcher_on

if not os.environ.get("CI"):
    pytest.importorskip("numba_cuda")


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


@pytest.mark.parametrize("stream", [2, 3], ids=["before the kernels", "before the downloads"])
def test_a_lost_event_wait_is_caught(monkeypatch, stream):
    follow = driver.Driver.follow
    monkeypatch.setattr(driver.Driver, "follow", lambda self, on, event: on == stream or follow(self, on, event))
    assert in_every_order() != [True] * len(ORDERS)


def test_a_buffer_that_is_reused_too_soon_is_caught(monkeypatch):
    start = Gpu.start
    monkeypatch.setattr(Gpu, "start", lambda self, *args: (start(self, *args), self._in_flight[-1].clear())[0])
    assert in_every_order() != [True] * len(ORDERS)


def test_a_table_that_changes_in_place_is_sent_again_and_16_bits_cross_as_16():
    tensors = {"Ids": np.array([0, 1]), "lod": np.array([0, 2]), "W": np.ones((5000, 8), "f2")}
    with installed(Runner()) as runner:
        for value in (1, 3):
            tensors["W"][...] = value
            assert opcli.run("embedding-pool", tensors, device="gpu")["Out"].tolist() == [[value] * 8]
    assert runner.counts["bytes uploaded"] < 2.01 * tensors["W"].nbytes


def test_a_foreign_array_is_used_where_it_lies_and_after_its_stream():
    class Foreign:
        def __init__(self, array, stream):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | {"stream": stream}

    with installed(Runner()) as runner:
        with (card := open_card()).driver:
            tensors = {
                name: Foreign(launcher_on(card, stream := card.driver.new_stream()).put(value), stream)
                for name, value in POOL.items()
            }
        for _ in range(2):
            runner.counts.clear()
            assert np.asarray(opcli.run("sequence-pool", tensors, device="gpu")["Out"]).tolist() == POOLED
        assert runner.counts["bytes uploaded"] == 0
        with pytest.raises(opcli.InputError, match="is on a GPU"):
            opcli.run("sequence-pool", tensors)


@pytest.mark.parametrize(("operator", "workload"), counts.all_workloads(), ids=lambda each: each.name)
def test_the_counts_are_as_published(operator, workload):
    """The sectors follow the compiler's version a little, so they are held to their target and not to the table."""
    published = (ROOT / "docs" / "gpu.md").read_text()
    for found in counts.count(operator, workload):
        assert found.setups == 0 and " | ".join(found.row().split(" | ")[:4]) in published
        if operator.name in ("sequence-pool", "softmax-cross-entropy", "shard-index"):
            assert (found.waits, found.sectors <= 1.25) == (1, True)


def test_a_second_process_compiles_nothing(here):
    script = """
import sys, opcli, helpers, ptx.driver as d
with d.installed(d.Runner()): opcli.run('sequence-pool', helpers.POOL, device='gpu')
print('opcli.kernels.compiler.gpu' in sys.modules)"""
    settings = environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}", NUMBA_CACHE_DIR=here)
    assert [subprocess.check_output([sys.executable, "-c", script], env=settings, text=True) for _ in range(2)] == [
        "True\n",
        "False\n",
    ]


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_kernels_assemble_for_real_cards(capability):
    from opcli.kernels.compiler.gpu import cubin

    compiled = []
    with installed(Runner(edit=lambda ptx: compiled.append(ptx) or ptx)):
        open_card().driver.capability = capability
        problem_of("sequence-pool", "max-long").run(False, "gpu")
    assert compiled and all(cubin(ptx.encode(), capability).startswith(b"\x7fELF") for ptx in compiled)


def test_numbas_simulator_is_named_as_such(here):
    ran = finish(
        spawn("run", "sequence-pool", save("in.h5", POOL), "--device", "gpu", "--json", env={"NUMBA_ENABLE_CUDASIM": 1})
    )
    assert "simulator" in ran.json["device"] and load(ran.json["output"])["Out"].tolist() == POOLED


def test_every_workload_is_right_on_the_simulator():
    rows = finish(spawn("bench", "--device", "gpu", "--seconds", 0, "--json", env={"NUMBA_ENABLE_CUDASIM": 1})).json[
        "rows"
    ]
    assert len(rows) > 40 and not any(row["problem"] or row["gb_per_second"] for row in rows)


def test_without_a_gpu_the_run_is_refused(here):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": 0}
    ran = finish(spawn("run", "sequence-pool", save("in.h5", POOL), "--device", "gpu", env=hidden), status=2)
    assert "no usable GPU" in ran.err and os.listdir() == ["in.h5"]


def test_gpu_check_rehearsed_on_the_runner(here):
    subprocess.run([sys.executable, ROOT / "tests" / "gpu_check.py", "figures", "--rehearse"], capture_output=True)
    figures = json.loads(Path("figures/figures.json").read_text())
    assert figures["failed"] == [] and "PTX runner" in figures["device"] and figures["rows"][0]["kernel_seconds"] > 0
    row = figures["rows"][0] | {"workload": "skewed", "bandwidth_share": 0.8, "peers": {"torch": {"speedup": 3.1}}}
    assert not list(missed_aims([row]))
    assert len(list(missed_aims([row | {"bandwidth_share": 0.6, "peers": {"torch": {"speedup": 2.9}}}]))) == 2
