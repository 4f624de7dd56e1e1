"""Drivers and toolkits that do not fit, the cache of kernels, and machines without a card."""

import os
import re
import subprocess
import sys

import pytest
from helpers import POOL, POOLED, ROOT, environment, finish, load, save, spawn
from ptx.runner import Runner
from ptx.stubs import installed

import opcli
from opcli.kernels.gpu import toolkit

PATHS = f"{ROOT}{os.pathsep}{ROOT / 'tests'}"


@pytest.mark.parametrize(("version", "saying"), [(12040, "[gpu-cu12]"), (12090, "[gpu-cu12]"), (11080, "Upgrade")])
def test_an_old_driver_is_refused_in_one_line(here, version, saying):
    command = [sys.executable, "-m", "ptx", "run", "sequence-pool", save("in.h5", POOL), "--device", "gpu"]
    settings = environment(PYTHONPATH=PATHS, OPCLI_TEST_DRIVER=version)
    ran = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n"), os.listdir()) == (2, 1, ["in.h5"])
    assert saying in ran.stderr and ("gpu-cu12" in ran.stderr) == (version >= 12000)


def test_only_another_toolkit_compiles_again(here):
    script = """
import sys, opcli, helpers
from opcli.kernels.gpu import toolkit
from ptx import runner, stubs
with stubs.installed(runner.Runner()):
    if sys.argv[1:]:
        toolkit.versions = lambda: ("12.9.4", (12, 9))
    opcli.run('sequence-pool', helpers.POOL, device='gpu')
print('opcli.kernels.compiler.gpu' in sys.modules)"""
    settings = environment(PYTHONPATH=PATHS, NUMBA_CACHE_DIR=here)
    runs = [[sys.executable, "-c", script, *other] for other in ([], [], ["other"])]
    assert [subprocess.check_output(each, env=settings, text=True) for each in runs] == ["True\n", "False\n", "True\n"]


@pytest.fixture
def ptx():
    with installed(Runner()) as runner:
        opcli.run("sequence-pool", POOL, device="gpu")
    return runner.loaded[0].encode()


def test_ptx_that_is_newer_than_the_linker_links(ptx):
    newer = re.sub(rb"\.version [\d.]+", b".version 14.0", ptx)
    assert not toolkit._link(newer, (9, 0)).image
    assert toolkit.link(newer, (9, 0)).image.startswith(b"\x7fELF")


def test_ptx_that_does_not_link_gives_the_log_and_what_to_install(ptx):
    with pytest.raises(opcli.InputError, match=r"(?s)tomorrow.*pip install 'cuda-toolkit\[nvjitlink,nvvm\]=="):
        toolkit.link(ptx.replace(b"ret;", b"tomorrow; ret;"), (9, 0))


def test_numbas_simulator_is_named_as_such(here):
    ran = finish(
        spawn("run", "sequence-pool", save("in.h5", POOL), "--device", "gpu", "--json", env={"NUMBA_ENABLE_CUDASIM": 1})
    )
    assert "simulator" in ran.json["device"] and load(ran.json["output"])["Out"].tolist() == POOLED


def test_every_workload_is_right_on_the_simulator():
    ran = finish(spawn("bench", "--device", "gpu", "--seconds", 0, "--json", env={"NUMBA_ENABLE_CUDASIM": 1}))
    rows = ran.json["rows"]
    assert len(rows) > 40 and not any(row["problem"] or row["gb_per_second"] for row in rows)


def test_without_a_gpu_the_run_is_refused(here):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": 0}
    ran = finish(spawn("run", "sequence-pool", save("in.h5", POOL), "--device", "gpu", env=hidden), status=2)
    assert "no usable GPU" in ran.err and os.listdir() == ["in.h5"]
