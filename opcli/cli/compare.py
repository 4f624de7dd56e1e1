"""`opcli compare`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opcli.cli import DIFFERS, options
from opcli.cli.console import histogram, print_json, say, show, strict, text, verdict_word

if TYPE_CHECKING:
    from opcli.checks.folders import Comparisons
    from opcli.checks.tolerance import Verdict

MOST_LISTED = 20
MOST_DETAILED = 3


def verdict_data(verdict: "Verdict") -> dict[str, Any]:
    return {"passed": verdict.passed, **strict(verdict)}


def show_verdicts(verdicts: list["Verdict"]) -> None:
    """Of many, only the failures are listed, and only the first few of those in detail."""
    failures = [verdict for verdict in verdicts if not verdict.passed]
    is_long = len(verdicts) > MOST_LISTED
    rows = []
    for v in failures if is_long else verdicts:
        figures = [f"{v.mismatches:,}", *(f"{x:.2g}" for x in (v.max_abs, v.max_rel, v.max_ulp))]
        figures.append(v.basis + (f"; the worst error is {v.max_excess:.2g}× it" if v.max_excess else ""))
        if v.problem:  # a short list has it in the details
            figures = ["", "", "", "", v.problem] if is_long else []
        rows.append([v.name, verdict_word(v.passed), *figures])
    show(["Tensor", "", ">Differ", ">Max abs", ">Max rel", ">Max ULP", "Tolerance"], rows)
    for v in failures[:MOST_DETAILED] if is_long else failures:
        say()
        say(text(f"{v.name}:", "bold"), v.problem or f"{v.mismatches:,} of {v.entries:,} entries differ")
        times = ["" if math.isinf(worst.excess) else f"{worst.excess:.3g}" for worst in v.worst]
        rows = [[str(w.position), str(w.actual), str(w.expected), x] for w, x in zip(v.worst, times, strict=True)]
        show(["Position", ">Actual", ">Expected", ">× tolerance"], rows)
        histogram("Error ÷ tolerance", {name: count for name, count in v.histogram.items() if count})


def _show(found: "Comparisons", first: bool) -> None:
    for comparison in found.files:
        if len(found.files) == 1 or not comparison.passed:
            say(text(comparison.actual, "bold"), "against", text(comparison.expected, "bold"))
            show_verdicts([each for each in comparison.tensors if not (first and each.passed)])
            say()
        if comparison.skipped:
            say(text(f"{comparison.expected}: text, and so not compared: {', '.join(comparison.skipped)}", "dim"))
    for path, reason in found.passed_over.items():
        say(text(f"passed over {path}: {reason}", "dim"))
    verdicts = [verdict.passed for comparison in found.files for verdict in comparison.tensors]
    files = f", in {len(found.files):,} files" if len(found.files) > 1 else ""
    if first and not all(verdicts):
        say(
            verdict_word(False),
            f"{found.files[-1].tensors[-1].name} is the first to differ, after {sum(verdicts):,} that match{files}",
        )
    else:
        say(verdict_word(all(verdicts)), f"{sum(verdicts):,} of {len(verdicts):,} tensors match{files}")


@click.command("compare")
@click.argument("actual")
@click.argument("expected")
@click.option("--rtol", type=options.tolerance, metavar="X", help="[default: 1e-10, 1e-5 or 1e-2, by the coarser type]")
@click.option("--atol", type=options.tolerance, metavar="X", help="[default: rtol times a typical expected magnitude]")
@click.option("--first", is_flag=True, help="Stop at the first tensor that differs, in the order of inspect.")
@options.junit_option
@options.printing
def command(actual: str, expected: str, rtol: float | None, atol: float | None, first: bool, **given: Any) -> None:
    """Hold every tensor of EXPECTED against ACTUAL.

    Each is a file, FILE:/group, FILE:tensor, a folder or FOLDER:/group. FILE:/step_* and 'FOLDER/step_*' choose
    by a pattern. Floats pass when |a - e| <= rtol*|e| + atol. Against an exported case, each entry has its own
    tolerance.
    """
    from opcli.checks.folders import compare
    from opcli.checks.tolerance import Tolerance

    found = compare(actual, expected, Tolerance(rtol, atol), first)
    passed = all(comparison.passed for comparison in found.files)
    if junit := given["junit"]:
        from opcli.checks.junit import write_junit

        tests = {c.expected: [(v.name, "" if v.passed else v.explanation()) for v in c.tensors] for c in found.files}
        write_junit(Path(junit), "opcli compare", tests)
    if given["as_json"]:
        files = [{**strict(c), "passed": c.passed, "tensors": list(map(verdict_data, c.tensors))} for c in found.files]
        print_json({"passed": passed, "files": files, "passed_over": found.passed_over})
    elif not given["quiet"]:
        _show(found, first)
    sys.exit(0 if passed else DIFFERS)
