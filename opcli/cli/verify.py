"""`opcli verify`."""

import sys
from pathlib import Path
from typing import Any

import click

from opcli.cli import DIFFERS, options
from opcli.cli.compare import verdict_data
from opcli.cli.console import print_json, progress_bar, say, show, strict, text, verdict_word
from opcli.host import FLOAT_TYPES


@click.command("verify", cls=options.OperatorCommand, short_help="Run a port on the cases, and judge it.")
@click.argument("name", metavar="OP")
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--function", metavar="FILE:NAME", help="The port is this Python function, in place of COMMAND.")
@click.option("--forward", is_flag=True, help="Only the forward pass.")
@click.option("--grad", is_flag=True, help="Only the gradient.")
@click.option("--dtype", type=click.Choice(FLOAT_TYPES), multiple=True, help="Only this type.")
@click.option("--only", multiple=True, metavar="ATTRIBUTE=VALUE", help="Only the cases that have this value.")
@click.option("--case", multiple=True, metavar="PATTERN", help="Only the cases with such a name.")
@click.option("--extensions", is_flag=True, help="Also padded batches, soft labels, 16-bit data and other forms.")
@click.option("--random", type=click.IntRange(0), default=0, metavar="N", help="Add this many random cases.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the random cases.  [default: 0]")
@click.option("--on", multiple=True, metavar="FILE", help="Your own input, in place of the cases.")
@click.option("--expect-fail", multiple=True, metavar="PATTERN", help="These cases are known to fail, and must.")
@click.option("--loosen", type=float, default=1.0, metavar="F", help="Multiply each tolerance by F.")
@click.option("--keep", metavar="DIR", help="Save each failing input, shrunk, with its expected results.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Cases at a time.  [default: 1]")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    metavar="SECONDS",
    help="For a case.  [default: 60]",
)
@options.binding
@options.compat_option
@options.junit_option
@options.printing
def command(name: str, words: tuple[str, ...], function: str | None, **given: Any) -> None:
    """Run a port once for each case and direction, and judge its results.

    In COMMAND, {input} becomes an HDF5 file without the answers, {output} the file to write, in any format that opcli
    reads, and {direction} forward or grad. No shell is involved.

    A function is called as NAME(tensors, attributes, direction), and returns a mapping of arrays. Its process is kept
    between the cases.

    The operator's flags, and those that bind tensors, go with --on.
    """
    from opcli.checks import verify
    from opcli.checks.port import Command, InChild
    from opcli.checks.selection import Selection

    if bool(words) == bool(function):
        raise click.UsageError("name the port once: as --function FILE:NAME, or as -- COMMAND...")
    port = InChild(function, given["timeout"]) if function else Command(words, given["timeout"])
    request = options.request_from(name, given)
    chosen = Selection(
        grads=verify.directions(request, given["forward"]),
        dtypes=given["dtype"],
        only=given["only"],
        patterns=given["case"],
        extensions=given["extensions"],
        random=given["random"],
        seed=given["seed"],
        compat=bool(request.compat),
    )
    judging = verify.Judging(
        given["expect_fail"], given["loosen"], given["keep"] and Path(given["keep"]), given["jobs"]
    )
    runs = verify.choose(request, given["on"], chosen, judging)
    with progress_bar(f"verify {request.name}", len(runs), not given["quiet"]) as progress:
        report = verify.verify(port, request.name, runs, judging, progress)
    passed = not report.surprises
    if given["junit"]:
        report.write_junit(Path(given["junit"]))
    if given["as_json"]:
        cases = [
            strict(o) | {"passed": o.passed, "tensors": list(map(verdict_data, o.tensors))} for o in report.outcomes
        ]
        for case in cases:
            del case["traits"]
        print_json(
            {"operator": request.name, "passed": passed, "in_common": report.in_common() or None, "cases": cases}
        )
    elif not given["quiet"]:
        rows = report.rows()[: verify.MOST_SHOWN]
        show(["Case", "Direction", "", ""], [[*row[:2], text(row[2], "red"), row[3]] for row in rows])
        for note in report.notes():
            say(note)
        say(verdict_word(passed), report.summary())
    sys.exit(0 if passed else DIFFERS)
