"""How `opcli run` reports."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opcli.cli.console import Styled, bar, counted, duration, say, shape, show, strict, text
from opcli.engine.batch.report import Report
from opcli.host.memory import format_size

STYLES = {"refused": "red", "done": "green"}
MAIN_FIGURES = "sum", "mean", "perplexity"
MOST_LINES = 40  # of inputs about which there is nothing to say but that they are done


def as_data(report: Report) -> dict[str, Any]:
    return strict(replace(report, loss=None)) | {"loss": report.loss.figures() if report.loss else None}


def _loss(figures: dict[str, Any]) -> str:
    line = "{rows:,} rows, sum {sum:.10g}, mean {mean:.6g}".format(**figures)
    if "perplexity" in figures:
        line += f", perplexity {figures['perplexity']:.6g}"
    if "first_not_finite" in figures:
        line += f". It is not finite from row {figures['first_not_finite']}"
    return line + (f" of {figures['first_not_finite_in']}" if "first_not_finite_in" in figures else "")


def _show_loss(title: str, figures: dict[str, Any]) -> None:
    """The further figures come first, so that the loss is the last line."""
    further = {name: value for name, value in figures.items() if isinstance(value, float) and name not in MAIN_FIGURES}
    say(", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in further.items()).capitalize())
    say(text(title, "bold"), _loss(figures))


def _rate(gb_per_second: float) -> str:
    return f"{gb_per_second:.2f}" if gb_per_second >= 0.01 else "<0.01"


def _times(report: Report) -> list[list[object]]:
    seconds = report.seconds
    moved = report.bytes["read"] + report.bytes["written"]
    rows: list[list[object]] = []
    for phase, spent in seconds.items():
        # Reads and writes overlap the kernels, so the waits for them say nothing of their speed.
        rate = _rate(moved / spent / 1e9) if phase in ("kernel", "total") and spent else ""
        share = "" if phase == "total" else bar(spent / seconds["total"], 30)
        rows.append([phase, duration(spent), rate, text(share, "cyan")])
    return rows


def _value(value: object) -> object:
    return ", ".join(map(str, value)) if isinstance(value, list) else value


def _title(report: Report) -> Styled:
    return text(f"{report.operator} gradient" if report.grad else report.operator, "bold")


def show_run(report: Report) -> None:
    title = _title(report)
    if report.status == "up to date":
        say(title, f"{report.output} is up to date")
    else:
        threads = f", {counted(report.threads, 'thread')}" if report.device == "cpu" else ""
        say(title, f"on {report.device}{threads}" + (", as Paddle computes it" if report.compat else ""))
        say(f"{report.input or 'bound tensors'} → {report.output or 'no output'}")
        rows = []
        for name, tensor in report.inputs.items():
            source = tensor.source.removeprefix(f"{report.input}: ")
            rows.append(["in", name, shape(tensor.shape), tensor.dtype, "" if source == name else source])
        rows += [["out", name, shape(tensor.shape), tensor.dtype, ""] for name, tensor in report.outputs.items()]
        show(["", "Tensor", ">Shape", "Type", "From" if any(row[4] for row in rows) else ""], rows)
        if report.ignored:
            say(text(f"ignored: {', '.join(report.ignored)}", "dim"))
        settings = [[name, _value(given["value"]), given["from"]] for name, given in report.attributes.items()]
        show(["Attribute", "Value", "From"], settings)
        show(["Phase", ">Time", ">GB/s", ""], _times(report))
        sizes = ", ".join(f"{format_size(size)} {what}" for what, size in report.bytes.items())
        parts = f" and {report.parts} parts" if report.parts > 1 else ""
        say(text(f"{sizes}, in {counted(report.blocks, 'block')}{parts}", "dim"))
    if report.loss:
        say()
        _show_loss("Loss:", report.loss.figures())


def show_batch(reports: Sequence[Report], total: dict[str, Any], seconds: float) -> None:
    has_loss = "rows" in total
    say(_title(reports[0]), f"over {len(reports):,} inputs")
    rows = []
    for number, report in enumerate(reports):
        if number >= MOST_LINES and not has_loss and report.status in ("done", "up to date"):
            continue
        status = "skipped: an earlier output" if report.status == "skipped" else report.status
        row = [report.input, text(status, STYLES.get(report.status, "dim"))]
        if has_loss and report.loss:
            figures = report.loss.figures()
            row += "{rows:,} {sum:.8g} {mean:.5g}".format(**figures).split()
            row += [f"{figures['perplexity']:.5g}"] if "perplexity" in total else []
        elif report.status == "done":
            row += [report.output or "", duration(report.seconds["total"])]
        rows.append(row)
    columns = [">Rows", ">Sum", ">Mean", ">Perplexity"] if has_loss else ["Output", ">Time"]
    show(["Input", "Status", *(columns[:-1] if has_loss and "perplexity" not in total else columns)], rows)
    if len(rows) < len(reports):
        say(text(f"and {len(reports) - len(rows):,} more; --json lists them all", "dim"))
    say()
    counts = [
        f"{total[key]:,} {key.replace('_', ' ')}" for key in ("done", "up_to_date", "skipped", "refused") if total[key]
    ]
    say(f"{', '.join(counts)}, in {duration(seconds)}")
    if has_loss:
        _show_loss("Loss:" if total["complete"] else "Loss, without the refused inputs:", total)
