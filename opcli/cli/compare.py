"""`opcli compare`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opcli.cli import DIFFERS, options
from opcli.cli.console import console, histogram, print_json, say, show, strict, text, verdict_word

if TYPE_CHECKING:
    from opcli.checks.compare import Comparison
    from opcli.checks.tolerance import Verdict


def verdict_data(verdict: "Verdict") -> dict[str, Any]:
    return {"passed": verdict.passed, **strict(verdict)}


def show_verdicts(verdicts: list["Verdict"]) -> None:
    rows = []
    for v in verdicts:
        figures = [f"{v.mismatches:,}", *(f"{x:.2g}" for x in (v.max_abs, v.max_rel, v.max_ulp, v.rtol, v.atol))]
        rows.append([v.name, verdict_word(v.passed), *([] if v.problem else figures)])
    show(["Tensor", "", ">Differ", ">Max abs", ">Max rel", ">Max ULP", ">rtol", ">atol"], rows)
    for v in (verdict for verdict in verdicts if not verdict.passed):
        console().print()
        say(text(f"{v.name}:", "bold"), v.problem or f"{v.mismatches:,} of {v.entries:,} entries differ")
        times = ["" if math.isinf(worst.excess) else f"{worst.excess:.3g}" for worst in v.worst]
        rows = [[w.position, str(w.actual), str(w.expected), x] for w, x in zip(v.worst, times, strict=True)]
        show(["Position", ">Actual", ">Expected", ">× tolerance"], rows)
        histogram("Error ÷ tolerance", {name: count for name, count in v.histogram.items() if count})


def _show(comparisons: list["Comparison"]) -> None:
    for comparison in comparisons:
        if len(comparisons) == 1 or not comparison.passed:
            say(text(comparison.actual, "bold"), "against", text(comparison.expected, "bold"))
            show_verdicts(comparison.tensors)
            if comparison.skipped:
                say(text(f"text, and so not compared: {', '.join(comparison.skipped)}", "dim"))
            console().print()
    verdicts = [verdict.passed for comparison in comparisons for verdict in comparison.tensors]
    files = f", in {len(comparisons):,} files" if len(comparisons) > 1 else ""
    say(verdict_word(all(verdicts)), f"{sum(verdicts):,} of {len(verdicts):,} tensors match{files}")


@click.command("compare")
@click.argument("actual")
@click.argument("expected")
@click.option("--rtol", type=options.tolerance, metavar="X", help="[default: 1e-10, 1e-5 or 1e-2, by the coarser type]")
@click.option("--atol", type=options.tolerance, metavar="X", help="[default: rtol × the expected tensor's RMS]")
@click.option("--junit", metavar="FILE", help="Also write a JUnit XML report.")
@options.printing
def command(
    actual: str, expected: str, rtol: float | None, atol: float | None, junit: str | None, as_json: bool, quiet: bool
) -> None:
    """Hold every tensor of EXPECTED against ACTUAL.

    Each is a file, FILE:/group, a folder or FOLDER:/group. Floats pass when |a − e| ≤ rtol·|e| + atol.
    """
    from opcli.checks import compare
    from opcli.storage.atomic import write_bytes
    from opcli.storage.output import check_report

    if junit:
        check_report(Path(junit))
    comparisons = compare.compare(actual, expected, rtol, atol)
    passed = all(comparison.passed for comparison in comparisons)
    if junit:
        write_bytes(Path(junit), compare.junit(comparisons))
    if as_json:
        files = [{**strict(c), "passed": c.passed, "tensors": list(map(verdict_data, c.tensors))} for c in comparisons]
        print_json({"passed": passed, "files": files})
    elif not quiet:
        _show(comparisons)
    sys.exit(0 if passed else DIFFERS)
