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
    from opcli.engine.report import Report
    from opcli.engine.request import Request


def _run(request: "Request", inputs: tuple[str, ...], given: dict[str, Any], reports: list["Report"]) -> bool:
    """Add each input's report as it comes. Returns whether it is a batch."""
    from opcli.cli import run_report
    from opcli.engine import batch
    from opcli.storage.files import Files

    with Files() as files:
        plan = batch.schedule(request, inputs, given["output"], not given["no_output"], given["resume"], files)
        plan.sweep()
        with progress_bar(request.name, len(plan.tasks), not given["quiet"]) as progress:
            if given["workers"] or given["scheduler"]:
                from opcli.engine.cluster import run_on_cluster

                results = run_on_cluster(request, plan, given["workers"], given["scheduler"], progress)
            else:
                results = batch.run_here(request, plan, files, progress)
            with closing(results):
                for report in chain(plan.settled, results):
                    if report.error and not (reports and reports[-1].error == report.error):
                        complain(report.error)
                    reports.append(report)
                    if given["as_json"]:
                        print_json(run_report.as_data(report))
    return plan.several


@click.command("run", cls=options.OperatorCommand)
@click.argument("operator", metavar="OP")
@click.argument("inputs", metavar="INPUT...", nargs=-1)
@click.option(
    "-o", "--output", metavar="OUT", help="A .h5, .hdf5 or .npz file, or a folder.  [default: beside the input]"
)
@click.option("--grad", is_flag=True, help="Compute the inputs' gradients.")
@click.option("--grad-ones", is_flag=True, help="As --grad, with ones as the output's gradient.")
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
    from opcli.engine import batch
    from opcli.engine.report import Report

    started, request, reports = time.perf_counter(), options.request_from(operator, given), list[Report]()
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
    total = batch.total(reports, bool(request.operator.loss) and not request.grad)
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
