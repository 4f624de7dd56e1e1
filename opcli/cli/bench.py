"""`opcli bench`."""

import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opcli import ops
from opcli.cli import DIFFERS, complain, options
from opcli.cli.console import bar, counted, duration, print_json, progress_bar, say, show, strict, text
from opcli.errors import InputError
from opcli.host import FLOAT_TYPES

if TYPE_CHECKING:
    from opcli.bench.measure import PeerRow, Row
    from opcli.bench.rigs import Rig
    from opcli.bench.subjects import Subject

SIZES = "classes", "length", "rows", "samples", "width"
PROBE_EVERY = 5  # seconds; the bandwidth of a shared machine drifts
MARKS = {"faster": "green", "slower": "red", "within noise": "dim"}


def counts(given: str) -> list[int]:
    values = [int(part) for part in given.split(",")]
    if min(values) < 1:
        raise ValueError("each must be at least 1")
    return values


def _rate(value: float | None) -> str:
    steps = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))
    return next((f"{value / size:.3g}{unit}" for size, unit in steps if value and value >= size * 0.9995), "")


def _peer_cell(peer: "PeerRow | None") -> object:
    """A port has no name for its way, and shows its time and its share of the bandwidth instead."""
    if not (peer and peer.timing):
        return text("differs", "red") if peer else "none"
    way = (
        peer.way.removeprefix("numpy")
        if peer.way
        else f"{peer.timing.seconds * 1e3:.3g} ms, {peer.bandwidth_share:.0%},"
    )
    return f"{way} {peer.speedup:.2f}×"


def _cells(row: "Row", against: tuple[str, ...], columns: set[str]) -> list[object]:
    if not row.timing:
        return [text("WRONG", "bold red")]
    share = row.bandwidth_share
    cells: list[object] = [
        f"{row.timing.seconds * 1e3:.{2 if row.timing.seconds >= 1e-3 else 3}f}",
        f"{row.timing.spread:.0%}",
    ]
    cells += [_rate(row.rows_per_second), "" if row.gb_per_second is None else f"{row.gb_per_second:.1f}"]
    cells += ["" if share is None else text(f"{share:4.0%} {bar(share, 8)}", "cyan")]
    if "gpu" in columns:
        cells += [f"{(row.kernel_seconds or 0) / row.timing.seconds:.0%}", f"{(row.transfer_seconds or 0) * 1e3:.1f}"]
    cells += map(_peer_cell, map(row.peers.get, against))
    if "baseline" in columns:
        cells.append(text(row.baseline or "new", MARKS.get(row.baseline or "", "dim")))
    return cells


def _show_summary(peer: str, summary: dict[str, Any]) -> None:
    means = [f"{direction} {mean:.2f}×" for direction, mean in summary["by_direction"].items()]
    apart = f" ({', '.join(means)})" if len(means) > 1 else ""
    say(f"{peer} is ahead on {summary['rows_behind']} of {counted(summary['rows'], 'row')}")
    worst = f"{summary['worst']:.2f}× at worst ({summary['worst_row']})"
    say(f"Against {peer}: {summary['geometric_mean']:.2f}× in the geometric mean{apart}, {worst}")


def _show(title: str, data: dict[str, Any], rows: list["Row"], against: tuple[str, ...], has_baseline: bool) -> None:
    from opcli.bench.records import labels

    say(text(title, "bold"))
    for threads, limit in data["bandwidth"].items():
        rates = f"reads {limit.read:.0f}, writes {limit.write:.0f} and " if data["device"] == "cpu" else ""
        who = f"with {counted(threads, 'thread')}" if data["device"] == "cpu" else "of the card"
        say(f"memory {who} at best {rates}copies {limit.copy:.0f} GB/s")
    columns = {"baseline"} if has_baseline else set()
    columns |= {"gpu"} if any(row.transfer_seconds for row in rows) else set()
    lines: list[list[object]] = []
    for number, (row, label) in enumerate(zip(rows, labels(rows), strict=True)):
        if number == 0 or row.operator != rows[number - 1].operator:
            lines.append([text(row.operator, "bold")])
        lines.append([f"  {label}", *_cells(row, against, columns)])
    headers = [
        "",
        ">ms",
        ">±",
        ">Rows/s",
        ">GB/s",
        "<Of bandwidth",
        *([">Kernels", ">From host, ms"] if "gpu" in columns else []),
    ]
    show([*headers, *(f">{name}" for name in against), *(["Baseline"] if has_baseline else [])], lines)
    say()
    compiling = duration(sum(row.compile_seconds for row in rows))
    say(text(f"Medians, ± the interquartile range. Compiling or loading took {compiling} more.", "dim"))
    for name, summary in data["against"].items():
        _show_summary(name, summary)


def _subjects(names: list[str], source: str | None, given: dict[str, Any], rig: "Rig") -> Iterator["Subject"]:
    from opcli.bench import subjects

    requests = [options.request_from(name, dict(given)) for name in names]
    sizes = {size: given[size] for size in SIZES if given[size]}
    if given["random"]:
        if sizes or given["workload"] or source or given["bindings"]:
            raise click.UsageError("--random draws its own workloads and sizes, and reads no file")
        for request in requests:
            yield from subjects.at_random(request, given["random"], given["seed"] or 0, given["dtype"], rig)
        return
    if source or given["bindings"]:
        if sizes or given["workload"] or given["dtype"] or len(names) > 1:
            raise click.UsageError("a file needs OP, and brings its own sizes and type")
        yield subjects.from_file(requests[0], source)
        return
    known = [workload for request in requests for workload in subjects.workloads(request.operator)]
    for name in set(given["workload"]) - {workload.name for workload in known}:
        raise InputError(f"there is no workload {name!r}. There are: {', '.join(dict.fromkeys(w.name for w in known))}")
    for size in sizes.keys() - {size for workload in known for size in workload.sizes}:
        raise InputError(f"{names[0]} has no size --{size}. It has --{', --'.join(known[0].sizes)}")
    for request in requests:
        yield from subjects.generated(request, given["workload"], sizes, given["dtype"], rig)


@click.command("bench", cls=options.OperatorCommand)
@click.argument("operator", metavar="[OP", required=False)
@click.argument("source", metavar="[INPUT]]", required=False)
@click.option("--against", multiple=True, metavar="PEER", help="Also time torch, numpy, or your port FILE:NAME.")
@click.option("--eager", is_flag=True, help="Leave torch.compile out, which needs a C++ compiler and takes minutes.")
@click.option("--grad/--forward", "only_grad", default=None, help="Only this direction.  [default: both]")
@click.option("--workload", multiple=True, metavar="NAME", help="Only this one, such as wide, narrow or skewed.")
@click.option(
    "--random", type=click.IntRange(1), metavar="N", help="For each operator, N jobs of random shape and type."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Of the random jobs.  [default: 0]")
@options.together(
    *(click.option(f"--{size}", type=counts, metavar="N,...", help="A size, or a sweep.") for size in SIZES)
)
@click.option("--dtype", type=click.Choice(FLOAT_TYPES), help="[default: the workload's]")
@click.option("--threads", "sweep", type=counts, metavar="N,...", help="A count, or a sweep.  [default: every core]")
@click.option("--seconds", type=click.FloatRange(0), default=0.6, metavar="X", help="For each row.  [default: 0.6]")
@click.option("--baseline", metavar="OLD.json", help="Mark each row faster, slower or within noise.")
@click.option("--csv", "csv_to", is_flag=False, flag_value="-", metavar="[FILE]", help="Write CSV, or print it alone.")
@click.option("--plot", metavar="FILE", help="Draw a chart, as .png, .svg or .pdf.")
@options.binding
@options.device_option
@options.compat_option
@options.printing
def command(operator: str | None, source: str | None, against: tuple[str, ...], **given: Any) -> None:
    """Time operators, after checking their results.

    Without OP it runs the standard suite. With INPUT it times that file's tensors, held in memory.
    """
    from opcli.bench import machine, peers, records
    from opcli.bench.measure import Contest, open_rig
    from opcli.checks import function
    from opcli.checks.conformance import directions
    from opcli.host.threads import usable_cores
    from opcli.storage.atomic import write_bytes
    from opcli.storage.output import check_report

    if given["as_json"] and given["csv_to"] == "-":
        raise click.UsageError("--json and --csv cannot both be printed: give --csv a FILE")
    if given["seed"] is not None and not given["random"]:
        raise click.UsageError("--seed draws the jobs of --random. A sampler's seed is --op-seed")
    rig = open_rig(given["device"])
    against = tuple(dict.fromkeys(against))
    if rig.simulated and (against or given["baseline"]):
        raise InputError("the simulator's times say nothing about a GPU, so they are compared with nothing")
    libraries = [peer for peer in against if peer in peers.LIBRARIES]
    for peer in libraries:
        peers.require(peer, given["device"])
    for peer in (peer for peer in against if peer not in libraries and not (":" in peer and operator)):
        raise click.UsageError(f"--against {peer}: a peer is torch, numpy, or for one OP a function FILE:NAME")
    with redirect_stdout(sys.stderr):  # what a port prints stays out of the report
        ports = {peer: function.load(peer) for peer in against if peer not in libraries}
    for path in {given["csv_to"], given["plot"]} - {None, "-"}:
        check_report(Path(path))
    if given["plot"]:
        records.check_plot(Path(given["plot"]))
    baseline = records.load_baseline(given["baseline"], given["device"]) if given["baseline"] else {}
    only_grad = True if operator and ops.find(operator)[1] else given["only_grad"]
    chosen = [op for op in ops.operators() if op.passes(rig.module) and (op.differentiated or not only_grad)]
    names = [options.request_from(operator, {"grad": only_grad}).name] if operator else [op.name for op in chosen]
    sweep = list(dict.fromkeys(given["sweep"] or [usable_cores()]))
    limits = {threads: rig.bandwidth(threads) for threads in sweep if not rig.simulated}
    rows: list[Row] = []
    contest = Contest(rig, given["device"], against, given["seconds"], not given["eager"], ports)
    probed = time.monotonic()
    with progress_bar("bench", len(names), not given["quiet"]) as progress, redirect_stdout(sys.stderr):
        for subject in _subjects(names, source, given, rig):
            progress(names.index(subject.problem.operator.name))
            for grad in directions(subject.problem.operator) if only_grad is None else [only_grad]:
                for threads in sweep:
                    rows.append(contest.measure(subject, grad, threads))
                    records.mark(rows[-1], baseline)
            if time.monotonic() > probed + PROBE_EVERY:
                limits = {threads: limit | rig.bandwidth(threads) for threads, limit in limits.items()}
                probed = time.monotonic()
    if not rig.simulated:
        for row in rows:
            row.hold_against(limits[row.threads])
    host = machine.describe([*libraries, "numba-cuda"] if given["device"] == "gpu" else libraries)
    data: dict[str, Any] = {
        "device": rig.name,
        "simulated": rig.simulated,
        "machine": host,
        "bandwidth": limits,
        "rows": rows,
    }
    data["against"] = {name: summary for name in against if (summary := records.summary(rows, name))}
    title = f"opcli on {host['cpu']}, {host['cores']} cores" if given["device"] == "cpu" else f"opcli on {rig.name}"
    if rig.simulated:
        title += ": these are not a GPU's times"
    if given["csv_to"] == "-":
        click.echo(records.as_csv(strict(data)), nl=False)
    elif given["as_json"]:
        print_json(data)
    elif not given["quiet"]:
        _show(title, data, rows, against, bool(given["baseline"]))
    if given["csv_to"] not in (None, "-"):
        write_bytes(Path(given["csv_to"]), records.as_csv(strict(data)).encode(errors="replace"))
    if given["plot"]:
        write_bytes(Path(given["plot"]), records.chart(rows, title, Path(given["plot"]).suffix[1:].lower()))
    for row in rows:
        for who, problem in {"the reference": row.problem, **{n: p.problem for n, p in row.peers.items()}}.items():
            if problem:
                complain(f"{row.operator}, {row.workload}, {row.direction} differs from {who}. {problem}")
    sys.exit(DIFFERS if any(row.problem or any(p.problem for p in row.peers.values()) for row in rows) else 0)
