"""A benchmark's results as CSV and as a chart, and against an earlier run."""

import csv
import io
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opcli import ops
from opcli.bench.measure import Row
from opcli.errors import InputError

NOISE = 0.05  # the least change that counts
KEY = "operator", "workload", "direction", "sizes", "dtype", "threads", "attributes"
COLOURS = "#2a6fbb", "#d9822b", "#3a9a5c", "#8456b0"


def _key(fields: Mapping[str, Any]) -> str:
    return json.dumps([fields[name] for name in KEY], sort_keys=True)


def load_baseline(path: str, device: str) -> dict[str, tuple[float, float]]:
    """Median and spread, by row."""
    try:
        earlier = json.loads(Path(path).read_bytes())
        if (earlier["device"] == "cpu") != (device == "cpu") or earlier["simulated"]:
            raise InputError(f"{path} was timed on {earlier['device']}, so it is no baseline for {device}")
        timings = {_key(row): row["timing"] for row in earlier["rows"] if row["timing"]}
        return {key: (float(timing["seconds"]), float(timing["spread"])) for key, timing in timings.items()}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read as the output of `opcli bench --json`: {error}") from error


def mark(row: Row, baseline: Mapping[str, tuple[float, float]]) -> None:
    if row.timing and (earlier := baseline.get(_key(vars(row)))):
        row.baseline_speedup = speedup = earlier[0] / row.timing.seconds
        beyond_noise = max(speedup, 1 / speedup) - 1 > max(NOISE, earlier[1] + row.timing.spread)
        row.baseline = ("faster" if speedup > 1 else "slower") if beyond_noise else "within noise"


def _flat(value: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(value, dict):
        return {name: cell for key, item in value.items() for name, cell in _flat(item, f"{prefix}{key}.").items()}
    # A spreadsheet would run text that begins like a formula.
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return {} if value is None else {prefix[:-1]: f"'{value}" if risky else value}


def as_csv(data: Mapping[str, Any]) -> str:
    """A line for each row, with the machine and the versions on every line."""
    lines = [_flat(row) | _flat({key: value for key, value in data.items() if key != "rows"}) for row in data["rows"]]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for line in lines for name in line}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def labels(rows: Sequence[Row]) -> list[str]:
    """Each row's workload, with whatever a sweep varies."""

    def label(row: Row) -> str:
        peers = [other for other in rows if (other.operator, other.workload) == (row.operator, row.workload)]
        swept = [f"{key}={size}" for key, size in row.sizes.items() if any(o.sizes[key] != size for o in peers)]
        threads = [f"threads={row.threads}"] if any(other.threads != row.threads for other in peers) else []
        return " ".join([row.workload, *swept, *threads, *(["grad"] if row.direction == "grad" else [])])

    return list(map(label, rows))


def summary(rows: Sequence[Row], peer: str) -> dict[str, Any]:
    """A summary of the speed-ups over a peer. It is empty if there are none.

    Beside other operators, one whose peer has a slower algorithm is left out: it would swamp the mean.
    """
    alike = [row for row in rows if not getattr(ops.find(row.operator)[0].module("bench"), "PEER_DOES_MORE", False)]
    rows = alike or rows
    found = [
        (speedup, f"{row.operator}, {label}", row.direction)
        for row, label in zip(rows, labels(rows), strict=True)
        if peer in row.peers and (speedup := row.peers[peer].speedup)
    ]
    if not found:
        return {}
    by_direction: dict[str, list[float]] = {}
    for speedup, _, direction in found:
        by_direction.setdefault(direction, []).append(speedup)
    worst, worst_row, _ = min(found)
    return {
        "geometric_mean": statistics.geometric_mean(speedup for speedup, _, _ in found),
        "by_direction": {name: statistics.geometric_mean(speedups) for name, speedups in by_direction.items()},
        "worst": worst,
        "worst_row": worst_row,
        "rows": len(found),
        "rows_behind": sum(speedup < 1 for speedup, _, _ in found),
    }


def check_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise InputError("--plot needs matplotlib: install opcli with the extra [plot]") from error
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{path}: the chart's extension chooses its format, such as .png, .svg or .pdf")


def chart(rows: Sequence[Row], title: str, kind: str) -> bytes:
    """Speed-ups on a logarithmic axis where there are peers, and else GB/s."""
    from matplotlib.figure import Figure

    peers = list(dict.fromkeys(name for row in rows for name in row.peers))
    series = {name: [row.peers[name].speedup if name in row.peers else None for row in rows] for name in peers}
    series = series or {"": [row.gb_per_second for row in rows]}
    figure = Figure(figsize=(8, 1.3 + 0.2 * len(rows) * (0.4 + 0.6 * len(series))), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(series)
    base = 1 if peers else 0
    for number, (name, values) in enumerate(series.items()):
        drawn = {at - 0.4 + height * (number + 0.5): value for at, value in enumerate(values) if value}
        lengths = [value - base for value in drawn.values()]
        colour = COLOURS[number % len(COLOURS)]
        bars = axes.barh(list(drawn), lengths, height, left=base, color=colour, label=f"against {name}")
        figures = [f"{value:.1f}×" if peers else f"{value:.0f}" for value in drawn.values()]
        axes.bar_label(bars, figures, padding=2, fontsize=8)
    names = [f"{row.operator}, {label}" for row, label in zip(rows, labels(rows), strict=True)]
    axes.set_yticks(range(len(rows)), names, fontsize=8, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(f"times as fast as {' or '.join(peers)}" if peers else "GB/s")
    axes.spines[["top", "right"]].set_visible(False)
    if peers:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.08)
        axes.axvline(1, color="0.3", linewidth=0.8)
    if len(peers) > 1:
        axes.legend(frameon=False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()
