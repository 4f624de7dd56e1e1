"""`opcli run`."""

import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

from opcli.cli import REFUSED, complain, describe_failure, options
from opcli.cli.console import print_json, progress_bar
from opcli.storage.urls import redacted

if TYPE_CHECKING:
    from opcli.engine.batch.report import Report
    from opcli.engine.request import Request


def _run(request: "Request", inputs: tuple[str, ...], given: dict[str, Any], reports: list["Report"]) -> bool:
    """Add each input's report as it comes. Returns whether it is a batch."""
    from opcli.cli import run_report
    from opcli.engine.batch.schedule import make_schedule, run_here
    from opcli.storage.files import Files

    with Files() as files:
        schedule = make_schedule(
            request, inputs, given["output"], files, write=not given["no_output"], resume=given["resume"]
        )
        schedule.sweep()
        with progress_bar(request.name, len(schedule.items), not given["quiet"]) as progress:
            if given["workers"] or given["scheduler"]:
                from opcli.engine.batch.cluster import run_on_cluster

                results = run_on_cluster(request, schedule, given["workers"], given["scheduler"], progress)
            else:
                results = run_here(request, schedule, files, progress)
            with closing(results):
                for report in chain(schedule.settled, results):
                    if report.error and not (reports and reports[-1].error == report.error):
                        complain(report.error)
                    reports.append(report)
                    if given["as_json"]:
                        print_json(run_report.as_data(report))
    return schedule.several


@click.command("run", cls=options.OperatorCommand)
@click.argument("operator", metavar="OP")
@click.argument("inputs", metavar="INPUT...", nargs=-1)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="A .h5, .npz, .safetensors or .parquet file, or a folder.  [default: beside the input]",
)
@click.option(
    "--output-format",
    type=click.Choice(["h5", "npz", "safetensors", "parquet"]),
    help="The format of outputs whose names are not given.",
)
@click.option(
    "--carry", multiple=True, metavar="NAME", help="Copy a column or tensor of the input into a Parquet output."
)
@click.option("--grad", is_flag=True, help="Compute the inputs' gradients.")
@click.option("--grad-ones", is_flag=True, help="As --grad, with ones as the output's gradient.")
@click.option("--outputs", type=options.names, metavar="NAME,...", help="Compute only these results.")
@options.binding
@click.option("--force", is_flag=True, help="Replace a file that is not an earlier opcli output.")
@click.option("--resume", is_flag=True, help="Skip inputs whose output is up to date.")
@click.option("--no-output", is_flag=True, help="Write no file, as when only the loss is wanted.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Run on a local Dask cluster.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on an existing Dask cluster.")
@options.machine
@options.printing
def command(operator: str, inputs: tuple[str, ...], **given: Any) -> None:
    """Run an operator, or its gradient, from file to file.

    INPUT is HDF5, NPZ, safetensors, Parquet, Arrow, a checkpoint of PyTorch or Paddle, or a folder. FILE:/group
    names a group inside a file, and FILE:/step_* several.
    """
    from opcli.cli import run_report
    from opcli.engine.batch.report import Report, total_of

    started = time.perf_counter()
    request = options.request_from(operator, given)
    reports: list[Report] = []
    if given["workers"] and given["scheduler"]:
        raise click.UsageError("--workers starts a cluster and --scheduler uses one: give only one of them")
    try:
        several = _run(request, inputs, given, reports)
    except BrokenPipeError:
        raise
    except Exception as error:
        if given["as_json"]:
            given_input = redacted(inputs[0]) if len(inputs) == 1 else None
            failure = Report(request.name, request.grad, given_input, device=request.device)
            print_json(run_report.as_data(replace(failure, status="refused", error=describe_failure(error))))
        raise
    total = total_of(reports, request.has_loss)
    if given["as_json"]:
        if several:
            print_json({"total": total})
    elif not given["quiet"]:
        if several:
            run_report.show_batch(reports, total, time.perf_counter() - started)
        elif total["complete"]:
            run_report.show_run(reports[0])
    if not total["complete"]:
        sys.exit(REFUSED)
