"""`opcli grad-check`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from opcli import ops
from opcli.cli import DIFFERS, options
from opcli.cli.compare import show_verdicts, verdict_data
from opcli.cli.console import print_json, progress_bar, say, show, strict, text, verdict_word

if TYPE_CHECKING:
    from opcli.checks.gradients import Outcome


def _show_outcome(outcome: "Outcome") -> None:
    part = f", rows {outcome.rows[0]:,} to {outcome.rows[1] - 1:,} (seeded)" if outcome.rows else ""
    say(text(outcome.operator, "bold"), f"{outcome.case}{part}")
    rows = []
    for result in outcome.inputs:
        rows.append([result.tensor, verdict_word(result.passed), f"{result.checked:,}", f"{result.skipped:,}"])
        if result.kernel is not None and result.numeric is not None:
            error = abs(result.kernel - result.numeric)
            rows[-1] += [f"{error:.1e}", str(result.position), f"{result.kernel:.6g}", f"{result.numeric:.6g}"]
    show(["Input", "", ">Checked", ">Skipped", ">Error", "Worst at", ">Kernel", ">Numeric"], rows)
    for result in outcome.inputs:
        if not result.checked and not (result.passed and any(other.checked for other in outcome.inputs)):
            say(f"{result.tensor}: nothing is left to check, as every entry is at a tie or an edge, or is not finite")
    if outcome.port:
        say()
        say(text("The port's gradients against the kernel's", "bold"))
        show_verdicts(outcome.port)
    say()


def _show(outcomes: list["Outcome"], in_full: bool) -> None:
    for outcome in outcomes:
        if in_full or not outcome.passed:
            _show_outcome(outcome)
    if not in_full:
        rows = []
        for name in dict.fromkeys(outcome.operator for outcome in outcomes):
            own = [outcome for outcome in outcomes if outcome.operator == name]
            results = [result for outcome in own for result in outcome.inputs]
            counts = len(own), sum(r.checked for r in results), sum(r.skipped for r in results)
            worst = f"{max(result.error for result in results):.2g}"
            rows.append(
                [name, verdict_word(all(outcome.passed for outcome in own)), *map("{:,}".format, counts), worst]
            )
        show(["Operator", "", ">Cases", ">Checked", ">Skipped", ">Error ÷ tolerance"], rows)
        say()
    passed = sum(outcome.passed for outcome in outcomes)
    say(verdict_word(passed == len(outcomes)), f"{passed} of {len(outcomes)} passed")


@click.command("grad-check", cls=options.OperatorCommand)
@click.argument("operator", metavar="[OP", required=False)
@click.argument("source", metavar="[INPUT]]", required=False)
@click.option("--gradients", metavar="FILE", help="Also judge this file's gradients, such as a port's.")
@click.option("--eps", type=click.FloatRange(1e-14, 0.1), metavar="X", help="The relative step.  [default: 1e-6]")
@click.option("--rtol", type=options.tolerance, metavar="X", help="[default: 1e-5; for --gradients, each entry's own]")
@click.option("--atol", type=options.tolerance, metavar="X", help="[default: 0, beyond rounding]")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Seeds the check's own choices.  [default: 0]")
@click.option("--grad-ones", is_flag=True, help="The port's gradients are for an output gradient of ones.")
@options.binding
@options.machine
@options.printing
def command(operator: str | None, source: str | None, gradients: str | None, **given: Any) -> None:
    """Hold the gradient kernels against central differences.

    Without INPUT it checks the built-in cases: of OP, or of every operator that has a gradient.
    """
    from opcli.checks.differences import Settings
    from opcli.checks.gradients import check_cases, check_file
    from opcli.checks.tolerance import Tolerance

    settings = Settings(**options.present({name: given[name] for name in ("eps", "rtol", "atol", "seed")}))
    names = [operator] if operator else [op.name for op in ops.operators() if op.differentiated]
    requests = [options.request_from(name, {**given, "grad": True}) for name in names]
    if operator and (source or given["bindings"]):
        outcomes = [check_file(requests[0], source, settings, gradients, Tolerance(given["rtol"], given["atol"]))]
    elif gradients or given["bindings"] or given["supplements"] or given["ignore"]:
        raise click.UsageError("--gradients, --input, --with and --ignore need OP and INPUT")
    else:
        with progress_bar("grad-check", 1, not given["quiet"]) as progress:
            outcomes = check_cases(requests, settings, progress)
    passed = all(outcome.passed for outcome in outcomes)
    if given["as_json"]:
        checks = [
            strict(outcome)
            | {
                "passed": outcome.passed,
                "inputs": [{"passed": result.passed, **strict(result)} for result in outcome.inputs],
                "port": list(map(verdict_data, outcome.port)),
            }
            for outcome in outcomes
        ]
        print_json({"passed": passed, "device": given["device"], "settings": settings, "checks": checks})
    elif not given["quiet"]:
        _show(outcomes, in_full=bool(operator))
    sys.exit(0 if passed else DIFFERS)
