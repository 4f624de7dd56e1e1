"""`make gpu-check`: the checks on a card, the most useful first. Each writes its figures as it ends.

It needs no network. With `--rehearse` the PTX runner stands in for the card, on tiny sizes.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/gpu/test_kernels.py"]
SANITIZED = "test_cases and float32 and (plain-f or wide-f or long-f or many-classes or sparse-f or even)"
SANITIZERS = "memcheck", "racecheck", "synccheck"
LIMITS = {"first": 45, "eager": 150, "tests": 130, "sanitizers": 80, "compiled": 160}  # seconds; under 10 minutes


def missed_aims(rows):
    for row in rows:
        name = f"{row['operator']}, {row['workload']}, {row['direction']}"
        speedup = row["peers"].get("torch", {}).get("speedup")
        is_large = row["workload"] != "small"
        is_bound_by_memory = is_large and row["operator"] in ("sequence-pool", "shard-index")
        is_skewed = row["workload"] == "skewed" or (is_large and row["operator"] == "hierarchical-sigmoid")
        if is_bound_by_memory and (share := row["bandwidth_share"] or 0) < 0.7:
            yield f"{name}: {share:.0%} of the copy bandwidth, where the aim is 70%"
        if speedup and speedup < (aim := 3 if is_skewed else 1):
            yield f"{name}: {speedup:.2f}x PyTorch, where the aim is {aim}x"


class Check:
    def __init__(self, folder, is_rehearsal):
        self.folder, self.is_rehearsal, self.started = folder, is_rehearsal, time.monotonic()
        self.figures = {"stages": {}, "benchmarks": {}, "missed": {}}
        self.settings = {"OPCLI_TEST_GPU": "runner" if is_rehearsal else "card", "OPENBLAS_NUM_THREADS": "1"}
        self.settings["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])

    def note(self, name, outcome):
        self.figures["stages"][name] = outcome
        self.figures["seconds"] = time.monotonic() - self.started
        (self.folder / "figures.json").write_text(json.dumps(self.figures, indent=1))
        print(f"{self.figures['seconds']:4.0f} s  {name}: {outcome}", *self.figures["missed"].get(name, ()), sep="\n")
        sys.stdout.flush()

    def run(self, name, command, limit):
        with open(self.folder / f"{name}.log", "w") as log, contextlib.suppress(subprocess.TimeoutExpired):
            settings = os.environ | self.settings
            ran = subprocess.run(command, cwd=ROOT, env=settings, stdout=log, stderr=log, timeout=max(limit, 0))
            return "failed" if ran.returncode else "passed"
        return "out of time"

    def side_by_side(self, commands, limit):
        with ThreadPoolExecutor(len(commands)) as pool:
            return dict(
                zip(commands, pool.map(lambda name: self.run(name, commands[name], limit), commands), strict=True)
            )

    def pytest(self, selection):
        if self.is_rehearsal:
            return [*PYTEST, "-k", f"({selection}) and shard-index"]
        return [*PYTEST, "-n", "8", "-k", selection]

    def benches(self, *flags):
        from opcli import ops

        if self.is_rehearsal:
            sizes = "--workload", "wide", "--rows", "90", "--seconds", "0"
            return {"sequence-pool": [sys.executable, "-m", "ptx", "bench", "sequence-pool", "--device", "gpu", *sizes]}
        flags = "--device", "gpu", "--against", "torch", *flags
        names = [operator.name for operator in ops.operators() if operator.passes("cuda")]
        return {name: [sys.executable, "-m", "opcli", "bench", name, *flags] for name in names}

    def benchmark(self, kind, *flags):
        """One operator at a time, so that each has the card to itself."""
        deadline = time.monotonic() + LIMITS[kind]
        for operator, command in self.benches("--seconds", "0.1", *flags).items():
            outcome = self.run(name := f"{kind}-{operator}", [*command, "--json"], deadline - time.monotonic())
            for line in (self.folder / f"{name}.log").read_text().splitlines():
                if line.startswith("{") and "rows" in (found := json.loads(line)):
                    self.figures["benchmarks"][name] = found
                    self.figures["missed"][name] = list(missed_aims(found["rows"]))
            self.note(name, outcome)

    def tests(self):
        """Each benchmark runs once beside them, only to fill the cache of torch.compile."""
        warm_ups = {f"warm-{name}": command for name, command in self.benches("--seconds", "0").items()}
        self.note("tests", self.side_by_side({"tests": self.pytest("test_"), **warm_ups}, LIMITS["tests"])["tests"])

    def sanitizers(self):
        if not shutil.which("compute-sanitizer"):
            return self.note("sanitizers", "skipped, as compute-sanitizer is not on the PATH")
        flags = "--error-exitcode", "1", *PYTEST, "-k", SANITIZED
        commands = {tool: ["compute-sanitizer", "--tool", tool, *flags] for tool in SANITIZERS}
        for tool, outcome in self.side_by_side(commands, LIMITS["sanitizers"]).items():
            self.note(tool, outcome)

    def has_failed(self):
        outcomes = self.figures["stages"].values()
        return "failed" in outcomes or "out of time" in outcomes or any(self.figures["missed"].values())


def main(folder, *flags):
    (folder := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    print(f"Each stage's log and figures.json go to {folder}")
    check = Check(folder, "--rehearse" in flags)
    check.note("first", check.run("first", check.pytest("test_a_job_agrees_with_the_cpu"), LIMITS["first"]))
    check.benchmark("eager", "--eager")
    check.tests()
    check.sanitizers()
    check.benchmark("compiled")
    return check.has_failed()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
