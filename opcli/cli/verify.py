"""`opcli verify`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opcli import ops
from opcli.cli import DIFFERS, options
from opcli.cli.compare import verdict_data
from opcli.cli.console import print_json, progress_bar, say, show, strict, text, verdict_word

if TYPE_CHECKING:
    from opcli.checks.verify import Outcome

MOST_SHOWN = 20


def _show(outcomes: list["Outcome"], common: str) -> None:
    failed = [outcome for outcome in outcomes if not outcome.passed]
    show(
        ["Case", "Direction", "", ""],
        [[o.case, o.direction, text(o.status, "red"), o.detail] for o in failed[:MOST_SHOWN]],
    )
    if len(failed) > MOST_SHOWN:
        say(text(f"and {len(failed) - MOST_SHOWN:,} more; --json lists them all", "dim"))
    for outcome in list(
        {outcome.stderr.rpartition("\n")[2]: outcome for outcome in reversed(failed) if outcome.stderr}.values()
    )[-3:]:
        say()
        say(text(f"The end of its stderr on {outcome.case}, {outcome.direction}:", "bold"))
        for line in outcome.stderr.split("\n"):
            say(" ", line)
    if failed:
        say()
    if common:
        say(f"It fails {common}.")
    if kept := [Path(outcome.kept) for outcome in failed if outcome.kept]:
        say(f"The failing inputs, shrunk and with their expected results, are in {kept[0].parent}")
    worst = max((verdict.max_excess or 0 for outcome in outcomes for verdict in outcome.tensors), default=0)
    margin = "" if failed else f"; the worst error is {worst:.2g} of its tolerance"
    say(verdict_word(not failed), f"{len(outcomes) - len(failed):,} of {len(outcomes):,} cases pass{margin}")


@click.command("verify", short_help="Run a port on the cases, and judge it.")
@click.argument("name", metavar="OP")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--forward", is_flag=True, help="Only the forward pass.")
@click.option("--grad", is_flag=True, help="Only the gradient.")
@click.option(
    "--dtype", type=click.Choice(["float32", "float64", "float16", "bfloat16"]), multiple=True, help="Only this type."
)
@click.option("--only", multiple=True, metavar="ATTRIBUTE=VALUE", help="Only the cases that have this value.")
@click.option("--extensions", is_flag=True, help="Also padded batches, soft labels, 16-bit data and other forms.")
@click.option("--random", type=click.IntRange(0), default=0, metavar="N", help="Add this many random cases.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the random cases.  [default: 0]")
@click.option("--keep", metavar="DIR", help="Save each failing input, shrunk, with its expected results.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Cases at a time.  [default: 1]")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    metavar="SECONDS",
    help="For a case.  [default: 60]",
)
@options.compat_option
@options.junit_option
@options.printing
def command(name: str, words: tuple[str, ...], **given: Any) -> None:
    """Run COMMAND once for each case and direction, and judge what it writes.

    In COMMAND, {input} becomes an HDF5 file without the answers, {output} the file to write, in any format that opcli
    reads, and {direction} forward or grad. No shell is involved.
    """
    from opcli.checks import traits, verify
    from opcli.checks.conformance import directions
    from opcli.checks.junit import write_junit
    from opcli.checks.port import Port

    operator, names_gradient = ops.find(name)
    port = Port(words, given["timeout"])
    asked = {False: given["forward"], True: given["grad"] or names_gradient}
    grads = [grad for grad, is_asked in asked.items() if is_asked] or directions(operator)
    narrowing = (given[key] for key in ("dtype", "only", "extensions", "random", "seed"))
    runs = verify.select(operator, verify.Selection(grads, *narrowing, bool(given["compat"])))  # type: ignore[call-arg]
    with progress_bar(f"verify {operator.name}", len(runs), not given["quiet"]) as progress:
        outcomes = verify.verify(port, runs, given["jobs"], given["keep"] and Path(given["keep"]), progress)
    common = traits.in_common(*([o.traits for o in outcomes if o.passed == passed] for passed in (False, True)))
    passed = all(outcome.passed for outcome in outcomes)
    if given["junit"]:
        tests = [
            (f"{o.case}, {o.direction}", "" if o.passed else f"{o.status}: {o.detail} {o.stderr}".strip())
            for o in outcomes
        ]
        write_junit(Path(given["junit"]), "opcli verify", {operator.name: tests})
    if given["as_json"]:
        cases = [strict(o) | {"passed": o.passed, "tensors": list(map(verdict_data, o.tensors))} for o in outcomes]
        for case in cases:
            del case["traits"]
        print_json({"operator": operator.name, "passed": passed, "in_common": common or None, "cases": cases})
    elif not given["quiet"]:
        _show(outcomes, common)
    sys.exit(0 if passed else DIFFERS)
