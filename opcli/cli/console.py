"""Printing: tables in which users' text stays text (with Rich on a terminal), strict JSON, and the progress bar."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opcli.cli import printable
from opcli.interrupt import on_interrupt

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

PATIENCE = 0.5  # seconds before a progress bar appears
MOST_RICH_ROWS = 200  # Rich takes a millisecond a row


class Styled(NamedTuple):
    value: str
    style: str


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(value: object, style: str = "") -> Styled:
    return value if isinstance(value, Styled) else Styled(printable(value), style)


def _rich(value: object) -> "Text":
    from rich.text import Text

    return Text(*text(value))


def say(*parts: object) -> None:
    """One line, which the terminal wraps, so that a path or a command can be copied whole."""
    if sys.stdout.isatty():
        return console().print(*map(_rich, parts), soft_wrap=True)
    print(*(text(part).value for part in parts))


def _show_in_rich(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        side = header[:1]
        fixed = header.startswith((">", "<"))
        made.add_column(
            _rich(header[fixed:]), justify="right" if side == ">" else "left", overflow="fold", no_wrap=fixed
        )
    for row in rows:
        made.add_row(*map(_rich, row))
    console().print(made)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def show(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A table. A column whose header begins with > or < is set to the right or the left, and never folded."""
    if not rows:
        return
    say()
    if sys.stdout.isatty() and len(rows) <= MOST_RICH_ROWS:
        return _show_in_rich(headers, rows)
    lines = [[text(cell).value for cell in row] for row in rows]
    if any(headers):
        lines.insert(0, [header.lstrip("<>") for header in headers])
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    aligners = [str.rjust if header[:1] == ">" else str.ljust for header in headers]
    for line in lines:
        print(
            "  ".join(align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=False)).rstrip()
        )


def bar(share: float, width: int) -> str:
    eighths = round(8 * width * min(max(share, 0), 1))
    if not (sys.stdout.encoding or "utf").lower().startswith("utf"):
        return "#" * (eighths // 8)
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()


def histogram(title: str, counts: dict[str, int]) -> None:
    most = max(counts.values(), default=0)
    bars = [text(bar(max(count / most, 1 / 240) if count else 0, 30), "cyan") for count in counts.values()]
    show(
        [title, ">Count", ""],
        [[name, f"{count:,}", drawn] for (name, count), drawn in zip(counts.items(), bars, strict=True)],
    )


def verdict_word(passed: bool) -> Styled:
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
    print(json.dumps(strict(value), allow_nan=False), flush=True)


@contextmanager
def progress_bar(title: str, total: float, wanted: bool) -> Iterator[Callable[[float], None]]:
    """Yields a call that takes how much is done. The bar goes to stderr, on a terminal, once the run proves long."""
    started = time.monotonic()
    shown = list[Any]()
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
