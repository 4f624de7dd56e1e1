"""The command line. Each command is a module here, loaded when it is used; only this package prints."""

import atexit
import codecs
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from opcli.errors import InputError
from opcli.version import VERSION

COMMANDS = ("run", "verify", "grad-check", "compare", "inspect", "cases", "bench", "ops")
DIFFERS, REFUSED, CLOSED = 1, 2, 141
PLAIN_MARKS = {
    "×": "x",
    "→": "->",
    "−": "-",
    "–": "-",
    "±": "+-",
    "÷": "/",
    "≤": "<=",
    "·": "*",
    "√": "sqrt ",
    "Σ": "sum",
    "ᵀ": "'",
}


@contextlib.contextmanager
def _noticing_a_closed_pipe() -> Iterator[None]:
    """Click would make it status 1, which here means a difference."""
    try:
        yield
    except BrokenPipeError:
        sys.exit(CLOSED)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.replace("_", "-") not in COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _noticing_a_closed_pipe():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _noticing_a_closed_pipe():
            return super().invoke(ctx)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="opcli")
def opcli() -> None:
    """Evaluate PaddlePaddle Fluid operators and their gradients, from file to file.

    Exit status: 0 done; 1 a check found a difference; 2 refused or failed; 130 interrupted; 141 stdout was closed.
    """


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it can neither drive the terminal nor forge a line."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    )


def complain(text: object) -> None:
    """Further lines are indented, so none passes for a message of its own."""
    with contextlib.suppress(OSError):
        print("opcli:", "\n  ".join(map(printable, str(text).split("\n"))), file=sys.stderr, flush=True)


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    marks = (PLAIN_MARKS.get(c) or c.encode("unicode_escape").decode() for c in error.object[error.start : error.end])
    return "".join(marks), error.end


codecs.register_error("marks", _in_ascii)


def describe_failure(error: BaseException) -> str:
    if isinstance(error, InputError):
        return error.for_command_line()
    if isinstance(error, MemoryError):
        return f"out of memory ({error}). A smaller --memory may help"
    return f"failed: {type(error).__name__}: {error}\nOPCLI_TRACEBACK=1 shows where"


def invoke(args: list[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        opcli(args, prog_name="opcli")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Exception as error:
        if os.environ.get("OPCLI_TRACEBACK"):
            raise
        complain(describe_failure(error))
    return REFUSED


def main() -> None:
    from opcli.cli import signals

    signals.install()
    if sys.argv[1:2] not in (["bench"], ["verify"]):  # idle BLAS threads spin; peers and ports keep their own
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    if not (sys.stdout and sys.stderr):
        os._exit(CLOSED)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="marks")  # type: ignore[union-attr]
    status = invoke(sys.argv[1:])
    atexit._run_exitfuncs()  # and no more: taking every object apart would add a quarter to the time of a small run
    try:
        sys.stdout.flush()
    except OSError as error:
        status = CLOSED if isinstance(error, BrokenPipeError) else REFUSED
    os._exit(status)
