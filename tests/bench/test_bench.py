"""What `opcli bench` checks and records. No test here depends on a speed."""

import csv
import importlib.util
import io
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import POOL, SAMPLES, cli, save

from opcli import ops
from opcli.bench import machine, measure, records
from opcli.cli.bench import SIZES
from opcli.ops.case import Peer
from opcli.ops.shard_index import bench, cpu

TINY = "--rows", 300, "--seconds", 0
ONE = "bench", "shard-index", *TINY
HAS_TORCH = importlib.util.find_spec("torch") or os.environ.get("CI")
PEERS = ["numpy", pytest.param("torch", marks=pytest.mark.skipif(not HAS_TORCH, reason="PyTorch is not installed"))]


@pytest.fixture(autouse=True)
def quick(here, monkeypatch):
    monkeypatch.setattr(machine, "PROBE", 1 << 20)
    monkeypatch.setattr("opcli.bench.measure.SETTLE", 0)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.thorough
def test_the_suite_has_every_operator_and_the_peers_agree(peer):
    report = cli("bench", *TINY, "--classes", 90, "--width", 20, "--against", peer, "--eager", "--json").json
    rows = report["rows"]
    assert report["against"][peer]["rows"] == sum(
        peer in row["peers"] and "top-k" not in row["operator"] for row in rows
    )
    wanted = {
        (op.name, direction)
        for op in ops.operators()
        for direction in ("forward", "grad")[: 1 + bool(op.differentiated)]
    }
    assert {(row["operator"], row["direction"]) for row in rows} == wanted
    assert all(row["timing"]["runs"] >= 3 and row["gb_per_second"] > 0 for row in rows)
    assert sum(peer in row["peers"] for row in rows) > len(rows) * {"numpy": 0.4, "torch": 0.95}[peer]


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize(
    "args", ["hsigmoid word2vec-huffman.h5 --is-sparse", "sequence-pool minilm-tokens.h5 --pooltype last"]
)
def test_a_users_file(args, peer):
    operator, name, *flags = args.split()
    assert name in cli("bench", operator, SAMPLES / name, *flags, "--seconds", 0, "--against", peer, "--eager").out


@pytest.mark.skipif(not HAS_TORCH, reason="PyTorch is not installed")
def test_the_best_of_pytorchs_ways_is_named_and_summed_up(monkeypatch):
    def slow_unless_compiled(torch, t, attrs):
        quick = with_torch(torch, t, attrs).forward
        monkeypatch.setattr(torch, "compile", lambda forward: quick)
        return Peer(lambda: time.sleep(0.05) or quick())

    with_torch = bench.with_torch
    monkeypatch.setattr(bench, "with_torch", slow_unless_compiled)
    report = cli(*ONE, "--against", "torch", "--json").json
    speedups = [row["peers"]["torch"]["speedup"] for row in report["rows"]]
    assert {row["peers"]["torch"]["way"] for row in report["rows"]} == {"compiled"}
    assert report["against"]["torch"]["geometric_mean"] == pytest.approx(np.sqrt(np.prod(speedups)))
    assert cli(*ONE, "--against", "torch", "--eager").out.splitlines()[-1].startswith("Against torch:")


def test_the_summary_has_each_direction_and_the_rows_behind():
    def row(workload, direction, speedup):
        peers = {"numpy": measure.PeerRow(speedup=speedup)}
        return measure.Row("sequence-pool", workload, direction, {}, "float32", 1, {}, peers=peers)

    rows = [row("a", "forward", 0.5), row("b", "forward", 8), row("a", "grad", 16), row("b", "grad", None)]
    assert records.summary(rows, "numpy") == {
        "geometric_mean": pytest.approx(4),
        "by_direction": pytest.approx({"forward": 2, "grad": 16}),
        "worst": 0.5,
        "worst_row": "sequence-pool, a",
        "rows": 3,
        "rows_behind": 1,
    }


def test_every_size_of_a_workload_has_a_flag():
    assert {size for op in ops.operators() for each in op.module("bench").WORKLOADS for size in each.sizes} == set(
        SIZES
    )


def test_a_wrong_result_is_not_timed(monkeypatch):
    call = cpu.Forward.__call__

    def wrong_at_the_end(self, block):
        call(self, block)
        block["Out"][-1] += 1

    monkeypatch.setattr(cpu.Forward, "__call__", wrong_at_the_end)
    ran = cli(*ONE, "--json", status=1)
    assert ran.json["rows"][0]["timing"] is None and "differs from the reference" in ran.err


def test_a_peer_that_disagrees_gets_no_ratio(monkeypatch):
    monkeypatch.setattr(bench, "with_numpy", lambda t, attrs: Peer(lambda: t["X"]))
    assert cli(*ONE, "--against", "numpy", "--json", status=1).json["rows"][0]["peers"]["numpy"]["speedup"] is None


@pytest.mark.floors
def test_sweeps_baselines_and_charts():
    sweep = "bench", "shard-index", "--workload", "column", "--rows", "10,20", "--threads", "1,2", "--seconds", 0
    old = cli(*sweep, "--json").json
    assert [(row["sizes"]["rows"], row["threads"]) for row in old["rows"]] == [(10, 1), (10, 2), (20, 1), (20, 2)]
    assert "numba" in old["machine"]["versions"]
    for row, (seconds, spread) in zip(old["rows"], [(1e6, 0), (1e-15, 0), (1, 1e12)], strict=False):
        row["timing"] |= {"seconds": seconds, "spread": spread}
    Path("old.json").write_text(json.dumps(old | {"rows": old["rows"][:3]}))
    rows = cli(*sweep, "--baseline", "old.json", "--json", "--plot", "chart.png", "--csv", "rows.csv").json["rows"]
    assert [row["baseline"] for row in rows] == ["faster", "slower", "within noise", None]
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG") and Path("rows.csv").read_text().count("\n") == 5


def test_a_name_stays_text_in_csv():
    out = cli("bench", "sequence-pool", save("=1+1.h5", POOL), "--forward", "--seconds", 0, "--csv").out
    (row,) = csv.DictReader(io.StringIO(out))
    assert row["workload"] == "'=1+1.h5" and row["machine.versions.numba"]


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("--width 3", "no size --width"),
        ("--workload x", "no workload"),
        ("--baseline x", "x cannot be read"),
        ("--plot x.y", ".png"),
        ("--grad", "no gradient"),
    ],
)
def test_refusals(flags, saying):
    assert saying in cli(*ONE, *flags.split(), status=2).err


def test_a_slope_that_overflows_float32_is_no_false_alarm():
    path = save("in.h5", {"X": np.float32([[1e-42, 1], [0.5, 0.5]]), "Label": [0, 1]})
    rows = cli("bench", "cross-entropy", path, "--seconds", 0, "--json").json["rows"]
    assert [row["problem"] for row in rows] == ["", ""]


def random_rows(*args):
    rows = cli("bench", *args, "--seconds", 0, "--json").json["rows"]
    return [(row["operator"], row["workload"], row["direction"]) for row in rows if row["timing"]]


def test_random_jobs_follow_the_seed_alone(monkeypatch):
    monkeypatch.setattr("opcli.bench.subjects.ENTRIES", (200, 2000))
    for operator in ops.operators():
        monkeypatch.setattr(operator.module("bench"), "MOST_TABLE", 2 * 10**6, raising=False)
    rows = random_rows("--random", 1, "--seed", 4, "--dtype", "float32")
    assert len(rows) == sum(2 if operator.differentiated else 1 for operator in ops.operators())
    more = random_rows("sample-logits", "--random", 3, "--seed", 4, "--dtype", "float32")
    assert more[:2] == [row for row in rows if row[0] == "sample-logits"]
    assert len(set(more)) == 6
    assert not set(more) & set(random_rows("sample-logits", "--random", 1, "--seed", 5, "--dtype", "float32"))


@pytest.mark.parametrize(
    ("args", "words"), [("sample-logits --seed 1", "--op-seed"), ("shard-index --random 1 --rows 5", "its own")]
)
def test_random_jobs_take_no_sizes_and_a_seed_needs_them(args, words):
    assert words in cli("bench", *args.split(), status=2).err


@pytest.mark.parametrize(("theirs", "agrees"), [([-np.inf, 1, 2.01], True), ([-1e20, 1, 3], False), ([0, 1, 2], False)])
def test_a_16_bit_peer_is_judged_apart_from_masked_entries(theirs, agrees):
    assert agrees == (not measure._difference("Out", np.float32([-1e20, 1, 2]), np.float32(theirs), "float16"))
