"""Printing: Rich tables in which users' text stays text, strict JSON, and the progress bar."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from opcli.cli import printable
from opcli.host.interrupt import on_interrupt

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

PATIENCE = 0.5  # seconds before a progress bar appears


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(value: object, style: str = "") -> "Text":
    from rich.text import Text

    return value if isinstance(value, Text) else Text(printable(value), style)


def say(*parts: object) -> None:
    """One line, which the terminal wraps, so that a path or a command can be copied whole."""
    console().print(*map(text, parts), soft_wrap=True)


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> "Table":
    """A column whose header begins with > or < is set to the right or the left, and never folded."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        side, fixed = header[:1], header.startswith((">", "<"))
        made.add_column(
            text(header[fixed:]), justify="right" if side == ">" else "left", overflow="fold", no_wrap=fixed
        )
    for row in rows:
        made.add_row(*map(text, row))
    return made


def show(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        console().print()
        console().print(table(headers, rows))


def bar(share: float, width: int) -> str:
    eighths = round(8 * width * min(max(share, 0), 1))
    if console().options.ascii_only:
        return "#" * (eighths // 8)
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()


def histogram(title: str, counts: dict[str, int]) -> None:
    most = max(counts.values(), default=0)
    bars = [text(bar(max(count / most, 1 / 240) if count else 0, 30), "cyan") for count in counts.values()]
    show(
        [title, ">Count", ""],
        [[name, f"{count:,}", drawn] for (name, count), drawn in zip(counts.items(), bars, strict=True)],
    )


def verdict_word(passed: bool) -> "Text":
    return text("ok", "green") if passed else text("FAIL", "bold red")


def shape(sizes: Sequence[int]) -> str:
    return " × ".join(f"{size:,}" for size in sizes) or "scalar"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 1e-3 else 3}f} ms"


def strict(value: Any) -> Any:
    """Plain data for JSON, which has no NaN or infinity: they become the strings that `float` reads."""
    if dataclasses.is_dataclass(value):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def print_json(value: Any) -> None:
    click.echo(json.dumps(strict(value), allow_nan=False))


@contextmanager
def progress_bar(title: str, total: float, wanted: bool) -> Iterator[Callable[[float], None]]:
    """Yields a call that takes how much is done. The bar goes to stderr, on a terminal, once the run proves long."""
    started, shown = time.monotonic(), list[Any]()
    with ExitStack() as stack:

        def update(done: float) -> None:
            if not shown and wanted and done < total and time.monotonic() - started > PATIENCE and sys.stderr.isatty():
                from rich.progress import Progress

                display = Progress(console=console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty())
                shown.extend([display, display.add_task(title, total=total)])
                stack.enter_context(on_interrupt(display.stop))
                stack.enter_context(display)
            if shown:
                shown[0].update(shown[1], completed=done)

        yield update
