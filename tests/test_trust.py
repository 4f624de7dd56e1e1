"""No wrong number with exit status 0: nothing that matters is dropped, and a run reads one version of each file."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import COMMAND, POOL, POOLED, cli, environment, finish, load, refused, run, save, spawn
from safetensors.numpy import save_file

import opcli
from opcli.engine.batch import schedule
from opcli.engine.run import blocks
from opcli.host import arithmetic_dtype, threads

pytestmark = pytest.mark.usefixtures("here")
SCE = "softmax-cross-entropy"
SCORES = {"Logits": np.float32([[0, 1, 4, 2], [3, 0, 1, 0.5], [1, 1, 0, 5]]), "Label": np.array([2, 0, 3])}
HEAD = {"X": np.float32([[1, 2], [3, 4]]), "Label": np.array([1, 4])}
W = np.arange(12, dtype="f4").reshape(6, 2) / 10


@pytest.mark.parametrize(
    ("operator", "tensors", "attrs", "name"),
    [
        (SCE, SCORES, {"label_smoothing": 0.1}, "label_smoothing"),
        (SCE, SCORES, {"axis": 0}, "axis"),
        (SCE, SCORES | {"sample_weight": [1, 2, 3]}, {}, "sample_weight"),
        (SCE, SCORES | {"CustomizedSamples": [1, 2, 3]}, {}, "CustomizedSamples"),
        ("sample-logits", SCORES, {"num_samples": 2, "ignore_index": 0}, "ignore_index"),
        ("sample-logits", SCORES | {"attention_mask": [1, 1, 0]}, {"num_samples": 2}, "attention_mask"),
        ("linear-cross-entropy", HEAD | {"W": W}, {"soft_label": True}, "soft_label"),
        ("sequence-pool", POOL | {"per_sample_weights": [1, 2, 3]}, {}, "per_sample_weights"),
    ],
)
@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_what_would_change_the_result_is_refused_until_ignored(operator, tensors, attrs, name, suffix):
    source = save("in" + suffix, tensors, attrs)
    refused(operator, source, saying=f"--ignore {name}")
    assert name in cli("run", operator, source, "--ignore", name, "--json").json["ignored"]


def test_neutral_values_are_not_refused():
    assert run(SCE, save("in.h5", SCORES, {"axis": 1, "label_smoothing": 0.0, "soft_label": False}))["Loss"].shape == (
        3,
        1,
    )


def test_all_that_is_unused_is_listed_and_a_misspelt_ignore_refused():
    args = "sequence-pool", save("in.h5", POOL, {"pool_kind": "max"}), "--with", save("more.npz", {"table": W})
    assert cli("run", *args, "--json").json["ignored"] == ["more.npz: table", "pool_kind"]
    refused(*args, "--ignore", "atention_mask", saying="no such tensor")


@pytest.mark.parametrize(
    ("model", "left_behind"),
    [
        ({"hs_0.w_0": W, "hs_0.b_0": W[:, 0]}, "hs_0.b_0"),
        ({"embed_tokens.weight": W, "lm_head.bias": W[:, 0]}, "lm_head.bias"),
        ({"shared.weight": W, "final_logits_bias": W[:, :1].T}, "final_logits_bias"),
        ({"head.weight": W, "norm.weight": W[:, 0], "norm.bias": W[:, 0], "counts": W[:, 0], "fc.bias": W[0]}, None),
    ],
)
def test_a_bias_is_not_left_behind(model, left_behind):
    save_file({name: value.copy() for name, value in model.items()}, "model.safetensors")
    args = "linear-cross-entropy", save("in.npz", HEAD), "-i", f"W=model.safetensors:{next(iter(model))}"
    if left_behind:
        refused(*args, saying=left_behind)
        assert (
            run(*args, "-i", f"Bias=model.safetensors:{left_behind}")["Loss"] != run(*args, "--ignore", "Bias")["Loss"]
        ).all()
    else:
        assert run(*args)["Loss"].shape == (2, 1)


def test_a_config_that_caps_the_logits():
    os.mkdir("model"), save_file({"lm_head.weight": W}, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps({"final_logit_softcapping": 30.0}))
    for place in ("model", "model/model.safetensors"):
        args = "linear-cross-entropy", save("in.npz", HEAD), "-i", f"W={place}:lm_head.weight"
        refused(*args, saying="final_logit_softcapping"), run(*args, "--ignore", "final_logit_softcapping")


def test_uint16_must_be_explained():
    source = save("in.npz", SCORES | {"Logits": SCORES["Logits"].astype(arithmetic_dtype("bfloat16")).view("u2")})
    refused(SCE, source, saying="--uint16")
    np.testing.assert_array_equal(run(SCE, source, "--uint16", "bfloat16")["Loss"], opcli.run(SCE, SCORES)["Loss"])
    assert run(SCE, source, "--uint16", "integer")["Loss"].dtype == "f8"


def test_netcdf_values_are_unpacked():
    with h5py.File(save("in.nc", {"X": np.int16([[10, -999], [30, 40]]), "lod": [0, 2]}), "r+") as file:
        file["X"].attrs.update(scale_factor=[0.5], add_offset=[1.0], _FillValue=np.int16([-999]))
    np.testing.assert_array_equal(run("sequence-pool", "in.nc")["Out"], [[11, np.nan]])


def test_two_files_supply_one_tensor():
    a, b = (save(name, {"W": W}) for name in ("a.npz", "b.npz"))
    refused("linear-cross-entropy", save("in.npz", HEAD), "--with", a, "--with", b, saying=["a.npz", "b.npz"])


def test_a_derived_seed_follows_the_labels_and_is_recorded():
    def samples(labels, *flags):
        return run(
            "sample-logits",
            save("in.npz", {"Logits": np.zeros((2, 999)), "Labels": labels}),
            "--num-samples",
            9,
            *flags,
        )["Samples"][0, 1:].tolist()

    assert samples([1, 3]) != samples([1, 2]) == samples([1, 2], "--memory", 1)
    with h5py.File("out.h5") as file:
        seed = file.attrs["seed"]
    assert samples([1, 3], "--seed", seed) == samples([1, 2])


def after_first(monkeypatch, module, name, action):
    original, done = getattr(module, name), []

    def call(*args):
        result = original(*args)
        done.append(done or action())
        return result

    monkeypatch.setattr(module, name, call)


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_a_file_that_is_rewritten_in_place_is_refused(monkeypatch, suffix):
    source, newer = (
        save(name + suffix, {"X": np.full((200_000, 2), value), "lod": [0, 200_000]})
        for name, value in (("in", 1.0), ("new", 2.0))
    )

    def rewrite():
        with open(source, "r+b") as file:
            file.write(newer.read_bytes())

    after_first(monkeypatch, blocks, "read", rewrite)
    refused("sequence-pool", source, "--memory", "1M", saying="changed while it was read")


def test_a_model_that_is_replaced_during_a_batch_is_kept_and_then_redone(monkeypatch):
    inputs, model = [save(f"{i}.npz", HEAD) for i in range(3)], save("model.h5", {"W": W})
    args = "run", "linear-cross-entropy", *inputs, "--with", model, "--resume", "--json"
    after_first(monkeypatch, schedule, "attempt", lambda: save("new.h5", {"W": -W}).replace(model))
    old, new = ({(line["status"], line["loss"]["sum"]) for line in cli(*args).lines[:-1]} for _ in range(2))
    assert len(old) == len(new) == 1 and old != new and new.pop()[0] == "done"


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_resume_redoes_an_output_that_lost_a_page(suffix):
    args = (
        "run",
        "sequence-pool",
        save("in.h5", {"X": np.ones((9000, 8)), "lod": np.arange(9001)}),
        "-o",
        "out" + suffix,
        "--resume",
        "--json",
    )
    assert [cli(*args).json["status"] for _ in range(2)] == ["done", "up to date"]
    with open("out" + suffix, "r+b") as file:
        file.seek(40 * 4096), file.write(bytes(4096))
    assert cli(*args).json["status"] == "done" and load("out" + suffix)["Out"].all()


def test_a_file_that_is_cut_under_a_mapping_is_a_refusal():
    script = """
import os
from opcli import cli
from opcli.engine.run import blocks
read = blocks.read
blocks.read = lambda *args: (read(*args), os.truncate("in.h5", 4096))[0]
cli.main()"""
    command = [
        sys.executable,
        "-c",
        script,
        "run",
        "sequence-pool",
        save("in.h5", {"X": np.ones((200_000, 2)), "lod": [0, 200_000]}),
    ]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, os.listdir()) == (2, ["in.h5"]) and "cut short" in done.stderr


def test_a_signal_ends_a_library_that_never_returns():
    script = """
from opcli.cli import signals; import ctypes; signals.install(); print(flush=True)
libc = ctypes.PyDLL(None); lock = ctypes.c_int(0); libc.pthread_spin_init(ctypes.byref(lock), 0)
for _ in range(2): libc.pthread_spin_lock(ctypes.byref(lock))"""
    process = subprocess.Popen(
        [sys.executable, "-c", script], env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    process.stdout.readline(), time.sleep(0.2), process.send_signal(signal.SIGTERM)
    assert "interrupted" in finish(process, 130).err


def test_more_virtual_sources_than_descriptors():
    layout = h5py.VirtualLayout((90, 2), "f4")
    for i in range(90):
        layout[i : i + 1] = h5py.VirtualSource(
            str(save(f"{i}.h5", {"X": np.float32([[1, np.nan if i == 89 else 1]])})), "X", (1, 2)
        )
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    process = spawn(
        "inspect", "in.h5", "--check-finite", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert "ulimit" in finish(process, 2).err
    assert "X[89, 1]" in cli("inspect", "in.h5", "--check-finite", status=1).out


@pytest.mark.parametrize(
    "args", ["compare in.h5 in.h5", "run sequence-pool in.h5 in2.h5 --json", "--help", "ops", "run --help"]
)
def test_a_closed_pipe_is_141(args):
    save("in.h5", POOL), save("in2.h5", POOL)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *args.split()], env=environment(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_one_refusal_has_its_json_line():
    for source in (save("in.npz", SCORES | {"Label": [9, 0, 0]}), "gone.npz"):
        line = cli("run", SCE, source, "--json", status=2).json
        assert line["status"] == "refused" and str(source) in line["error"]


def test_a_name_cannot_forge_a_line():
    source = save("e.h5", {"A\nok 9 of 9 tensors match": [1.0]})
    for ran in (
        cli("compare", save("a.h5", {"A": [1.0]}), source, status=1),
        cli("inspect", source),
        cli("run", SCE, source, status=2),
    ):
        assert not any(line.startswith("ok") for line in (ran.out + ran.err).splitlines())


def test_an_ascii_terminal_gets_ascii_marks():
    out = finish(spawn("run", "sequence-pool", save("in.h5", POOL), env={"PYTHONIOENCODING": "ascii"})).out
    assert "in.h5 -> in.sequence-pool.h5" in out and "3 x 2" in out and "?" not in out


def test_a_loss_that_is_not_finite_names_its_row():
    logits = np.zeros((3, 2000, 2), "f4")
    logits[1, 777] = np.nan
    assert (
        "from row [1, 777]"
        in cli(
            "run",
            SCE,
            save("in.npz", {"Logits": logits, "Label": np.zeros((3, 2000), int)}),
            "--no-shift",
            "--memory",
            "9K",
        ).out
    )


def test_a_type_that_cannot_be_read_is_no_damage_and_spoils_nothing_else():
    with h5py.File(save("in.h5", POOL), "r+") as file:
        h5py.h5d.create(file.id, b"when", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
        file["csr/data"], file["csr/indices"], file["csr/indptr"] = [1.0], [0], [0, 1]
    assert run("sequence-pool", "in.h5")["Out"].tolist() == POOLED and "damaged" not in cli("inspect", "in.h5").out
    refused("sequence-pool", "in.h5", "-i", "X=csr", saying="sparse matrix")


def test_a_file_system_without_locks(monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    assert run("sequence-pool", save("in.h5", POOL))["Out"].tolist() == POOLED


def test_where_no_thread_can_start(monkeypatch):
    def cannot(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", cannot), monkeypatch.setattr(threads, "_idle", [])
    source = save("in.h5", {"X": np.ones((900_000, 4)), "lod": [0, 900_000]}, compression="gzip")
    assert run("sequence-pool", source, "--threads", 4, "--memory", "20M")["Out"].tolist() == [[1] * 4]


def test_the_same_bits_wherever_the_arrays_lie(rng):
    logits, labels, room = rng.normal(size=(9, 5001)).astype("f4"), rng.integers(0, 5001, 9), np.empty(50_000, "f4")
    results, kept = set(), []
    for shift in range(16):
        (moved := room[shift:][: logits.size].reshape(logits.shape))[...] = logits
        kept.append(
            (np.empty(200_000 + 16 * shift, "u1"), opcli.run(SCE, {"Logits": moved, "Label": labels}, grad_ones=True))
        )
        results.add(kept[-1][1]["Logits@GRAD"].tobytes())
    assert len(results) == 1
