"""`opcli run`."""

import sys
import time
from typing import Any

import click

from opcli.cli import REFUSED, complain, options
from opcli.cli.console import print_json, progress_bar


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

    INPUT is HDF5, NPZ or safetensors. FILE:/group names a group inside HDF5, and FILE:/step_* several.
    """
    from opcli.cli import run_report
    from opcli.engine import batch
    from opcli.storage.files import Files

    started, request = time.perf_counter(), options.request_from(operator, given)
    if given["workers"] and given["scheduler"]:
        raise click.UsageError("--workers starts a cluster and --scheduler uses one: give only one of them")
    with Files() as files:
        plan = batch.schedule(request, inputs, given["output"], not given["no_output"], given["resume"], files)
        plan.sweep()
        reports = []
        with progress_bar(request.name, len(plan.tasks), not given["quiet"]) as progress:
            if given["workers"] or given["scheduler"]:
                from opcli.engine.cluster import run_on_cluster

                results = run_on_cluster(request, plan, given["workers"], given["scheduler"], progress)
            else:
                results = batch.run_here(request, plan, files, progress)
            for part in (plan.settled, results):
                for report in part:
                    reports.append(report)
                    if report.error:
                        complain(report.error)
                    if given["as_json"] and (plan.several or not report.error):
                        print_json(run_report.as_data(report))
    total = batch.total(reports, bool(request.operator.loss) and not request.grad)
    if given["as_json"]:
        if plan.several:
            print_json({"total": total})
    elif not given["quiet"]:
        if plan.several:
            run_report.show_batch(reports, total, time.perf_counter() - started)
        elif total["complete"]:
            run_report.show_run(reports[0])
    if not total["complete"]:
        sys.exit(REFUSED)
