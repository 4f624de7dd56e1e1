"""`make gpu-check`: the tests on a card, compute-sanitizer, and the benchmark held against its aims.

It needs no network. With `--rehearse` the PTX runner stands in for the card, on tiny sizes and without the sanitizer.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/gpu/test_kernels.py"]
BENCH = [sys.executable, "-m", "opcli", "bench", "--device", "gpu", "--against", "torch"]
SANITIZED = "test_cases and float32 and (plain-f or wide-f or long-f or many-classes or sparse-f or even)"
SANITIZERS = "memcheck", "racecheck", "synccheck"
LIMITS = {"tests": 150, "sanitizer": 90, "bench": 230}  # seconds, under 8 minutes together


def stage(folder, commands, limit, **settings):
    """Run the commands side by side, each into its log. Returns the names of those that failed."""

    def fails(name):
        with open(folder / f"{name}.log", "w") as log, contextlib.suppress(subprocess.TimeoutExpired):
            return subprocess.run(
                commands[name], cwd=ROOT, env=os.environ | settings, stdout=log, stderr=log, timeout=limit
            ).returncode
        return True

    with ThreadPoolExecutor(len(commands)) as pool:
        return [name for name, failed in zip(commands, pool.map(fails, commands), strict=True) if failed]


def missed_aims(rows):
    for row in rows:
        name, speedup = (
            f"{row['operator']}, {row['workload']}, {row['direction']}",
            row["peers"].get("torch", {}).get("speedup"),
        )
        is_large = row["workload"] != "small"
        is_bound_by_memory = is_large and row["operator"] in ("sequence-pool", "shard-index")
        is_skewed = row["workload"] == "skewed" or (is_large and row["operator"] == "hierarchical-sigmoid")
        if is_bound_by_memory and (share := row["bandwidth_share"] or 0) < 0.7:
            yield f"{name}: {share:.0%} of the copy bandwidth, where the aim is 70%"
        if speedup and speedup < (aim := 3 if is_skewed else 1):
            yield f"{name}: {speedup:.2f}x PyTorch, where the aim is {aim}x"


def rehearse(folder):
    from ptx.driver import Runner, installed

    from opcli.cli import invoke

    failed = stage(folder, {"tests": [*PYTEST, "-k", "test_cases and even"]}, LIMITS["tests"])
    with (
        installed(Runner()),
        mock.patch.multiple("opcli.bench.gpu", PROBE=4096, FLUSH=512),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        status = invoke(
            [
                "bench",
                "sequence-pool",
                "--workload",
                "wide",
                "--rows",
                "90",
                "--device",
                "gpu",
                "--seconds",
                "0",
                "--json",
            ]
        )
    (folder / "bench.log").write_text(out.getvalue())
    return failed + ["bench"] * bool(status)


def on_a_card(folder):
    from opcli import ops

    # Each operator's benchmark runs once beside the tests, only to fill the caches of both compilers.
    warm_ups = {f"warm-{op.name}": [*BENCH, op.name, "--seconds", "0"] for op in ops.operators() if op.passes("cuda")}
    failed = stage(
        folder,
        {"tests": [*PYTEST, "-n", "8"], **warm_ups},
        LIMITS["tests"],
        OPCLI_TEST_GPU="card",
        OPENBLAS_NUM_THREADS="1",
    )
    sanitized = {
        tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *PYTEST, "-k", SANITIZED]
        for tool in SANITIZERS
    }
    failed = [name for name in failed if name == "tests"] + stage(
        folder, sanitized, LIMITS["sanitizer"], OPCLI_TEST_GPU="card"
    )
    return failed + stage(folder, {"bench": [*BENCH, "--seconds", "0.15", "--json"]}, LIMITS["bench"])


def main(folder, *flags):
    (folder := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    started, failed = time.monotonic(), (rehearse if "--rehearse" in flags else on_a_card)(folder)
    lines = [line for line in (folder / "bench.log").read_text().splitlines() if line.startswith("{")]
    figures = json.loads(lines[0]) if lines else {"rows": []}
    figures |= {"failed": failed, "missed": list(missed_aims(figures["rows"])), "seconds": time.monotonic() - started}
    (folder / "figures.json").write_text(json.dumps(figures, indent=1))
    print(*(f"FAILED: see {folder / name}.log" for name in failed), *figures["missed"], sep="\n")
    print(f"{figures.get('device')}: {figures.get('against')}. The figures are in {folder / 'figures.json'}")
    return bool(failed or figures["missed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
