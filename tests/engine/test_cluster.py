"""Batches on Dask: a local cluster, and a real scheduler whose workers and links fail."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import distributed
import numpy as np
import pytest
from helpers import POOL, assert_close, batches, cli, environment, finish, load, run, save, spawn
from servers import running

from opcli.engine.batch import cluster

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.floors]
DASK, UNSEEN = (
    [sys.executable, "-m", "dask"],
    ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
)
WITHOUT_OPCLI = "import sys; sys.modules['opcli'] = None"
WATCHED = """
import os, time
from opcli.engine.batch import worker
def watched(self, order, progress, answer=worker.Worker._answer):
    name, log = order.item.input.path.stem, order.item.input.path.with_name("log")
    with log.open("a") as file:
        print(name, order.request.memory, file=file)
    if name == "fatal-part" and order.part and order.part.part.blocks.start and len(log.read_text().splitlines()) < 4:
        os._exit(1)
    if name == "deadly":
        os._exit(1)
    while name == "slow":
        progress(0), time.sleep(0.05)
    return answer(self, order, progress)
if worker.Worker._answer.__name__ != "watched":  # Dask runs this several times
    worker.Worker._answer = watched
"""


@contextmanager
def dask_cluster(workers, *flags, preload=WATCHED):
    """The scheduler cannot import opcli, and nothing runs in the client's folder."""
    options = {"env": environment(), "cwd": "/"}
    with running(
        lambda port: [*DASK, "scheduler", *UNSEEN, "--port", port, "--preload", WITHOUT_OPCLI], **options
    ) as port:
        command = [
            *DASK,
            "worker",
            address := f"tcp://127.0.0.1:{port}",
            *UNSEEN,
            "--no-nanny",
            "--preload",
            preload,
            *flags,
        ]
        processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) for _ in range(workers)]
        try:
            with distributed.Client(address, set_as_default=False) as client:
                client.wait_for_workers(workers, 60)
                yield client
        finally:
            for process in processes:
                process.kill(), process.wait()


def log():
    return [line.split() for line in Path("log").read_text().splitlines()] if os.path.exists("log") else []


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def same_outputs(first, second):
    assert sorted(os.listdir(first)) == sorted(os.listdir(second))
    for name in os.listdir(first):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes()


def test_a_local_cluster_gives_a_plain_runs_results(rng):
    args = "run", "hsigmoid", *batches(5, rng), save("bad.npz", POOL), "--with", "model.h5", "--json"
    plain, ran = cli(*args, "-o", "plain", status=2), finish(spawn(*args, "-o", "dask", "--workers", 2), 2)
    same_outputs("plain", "dask")
    assert ran.lines[-1] == plain.lines[-1] and ran.err.count("opcli:") == 1 and "bad.npz" in ran.err


def test_only_the_input_that_kills_its_workers_is_refused():
    inputs = [save(f"{name}.h5", {"rows": POOL["X"], "lod": POOL["X@LOD0"]}) for name in ("a", "deadly", "b", "c", "d")]
    with open("rows", "wb") as file:  # a file under the dataset's name, which a plain run does not take for it
        np.save(file, np.zeros((3, 2)))
    with dask_cluster(2, "--nthreads", "4", "--memory-limit", "1GB") as client:
        ran = cli(
            "run",
            "sequence-pool",
            *inputs,
            "-i",
            "X=rows",
            "--memory",
            "9G",
            "--scheduler",
            client.scheduler.address,
            "--json",
            status=2,
        )
    assert [line["status"] for line in ran.lines[:-1]] == [
        "done",
        "refused",
        "done",
        "done",
        "done",
    ] and "workers died" in ran.err
    assert load("d.sequence-pool.h5")["Out"].all() and all(int(memory) < 250e6 for _, memory in log())


def test_workers_share_one_input_though_one_dies(rng):
    tensors = {"X": rng.normal(size=(300, 4)), "W": rng.normal(size=(7, 4)), "Label": rng.integers(0, 7, 300)}
    options = "--grad-ones", "--outputs", "Loss,X@GRAD,W@GRAD,SequenceLoss", "--memory", 9000
    args = "linear-cross-entropy", save("fatal-part.h5", tensors | {"lod": [0, 7, 290, 300]}), *options
    plain = run(*args, to="plain.h5")
    with dask_cluster(2, "--nthreads", "1") as client:
        scheduler = "--scheduler", client.scheduler.address
        save("bad.h5", tensors | {"Label": [1] * 299 + [7]})
        ran = cli("run", args[0], "bad.h5", "--memory", 9000, *scheduler, status=2)
        assert "bad.h5: Label[299, 0] is 7" in ran.err and len(log()) > 2
        os.remove("log")
        report = cli("run", *args, *scheduler, "-o", "shared.h5", "--json").json
        assert (report["parts"], report["threads"]) == (2, 1)
        eventually(lambda: len(client.nthreads()) == 1)
    assert_close(shared := load("shared.h5"), plain)
    assert all(shared[name].tobytes() == plain[name].tobytes() for name in ("Loss", "X@GRAD"))
    assert sorted(os.listdir()) == ["bad.h5", "fatal-part.h5", "log", "plain.h5", "shared.h5"]


def test_batches_share_a_worker_and_leave_nothing_behind():
    def held():
        import gc

        return sum(len(each._open) for each in gc.get_objects() if type(each).__name__ == "Files")

    with dask_cluster(1, "--nthreads", "2") as client:
        args = "run", "sequence-pool", "--scheduler", client.scheduler.address
        first = spawn(*args, save("slow.h5", POOL), save("later.h5", POOL))
        eventually(log)
        cli(*args, save("a.h5", POOL), save("b.h5", POOL))
        first.kill(), first.communicate()
        eventually(lambda: not any(client.run(held).values()))
    assert [name for name, _ in log()] == ["slow", "a", "b"] and not list(Path().glob("[sl]*pool.h5"))


def test_a_lost_scheduler_leaves_the_totals_and_the_way_on(rng):
    inputs = batches(3, rng)
    with dask_cluster(1) as client:
        args = "run", "hsigmoid", inputs[0], inputs[1].rename("slow.npz"), inputs[2], "--with", "model.h5", "--json"
        process = spawn(
            *args, "--scheduler", client.scheduler.address, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": 1}
        )
        eventually(lambda: len(log()) == 2)
    ran = finish(process, 2)
    assert ran.lines[-1]["total"].items() >= {"rows": 3, "done": 1, "refused": 2}.items()
    assert ran.err.count("opcli:") == 1 and "--resume" in ran.err


def test_workers_without_opcli():
    with dask_cluster(1, preload=WITHOUT_OPCLI) as client:
        assert (
            "Install it on the workers"
            in cli("run", "sequence-pool", save("a.h5", POOL), "--scheduler", client.scheduler.address, status=2).err
        )


@pytest.mark.parametrize(
    ("address", "is_safe"),
    [
        ("tcp://worker.invalid:1", False),
        ("worker.invalid:1", False),
        ("tls://worker.invalid:1", True),
        ("tcp://127.0.0.1:1", True),
    ],
)
def test_credentials_never_travel_in_clear(address, is_safe, monkeypatch):
    def no_connection(*args):
        raise cluster.InputError("it would connect")

    monkeypatch.setattr(cluster, "_client", no_connection)
    ran = cli(
        "run",
        "hsigmoid",
        save("a.h5", POOL),
        "--epmap",
        "a.h5,s3://madeup:madeup@b/w.h5",
        "--scheduler",
        address,
        status=2,
    )
    assert ("would connect" if is_safe else "in clear") in ran.err and "madeup" not in ran.err
