"""The command line. Each command is a module here, loaded when it is used; only this package prints."""

import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys
from types import FrameType

import click

from opcli.errors import InputError
from opcli.version import VERSION

COMMANDS = ("run", "grad-check", "bench", "compare", "inspect", "cases", "ops")
DIFFERS, REFUSED, INTERRUPTED = 1, 2, 130


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.replace("_", "-") not in COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="opcli")
def opcli() -> None:
    """Evaluate PaddlePaddle Fluid operators and their gradients, from file to file.

    Exit status: 0 done; 1 a check found a difference; 2 refused or failed; 130 interrupted.
    """


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


def complain(text: object) -> None:
    click.echo(f"opcli: {printable(text)}", err=True)


def _stop(number: int, frame: FrameType | None) -> None:
    """End here and now. A KeyboardInterrupt can be swallowed by LLVM's callbacks, or wait for a slow thread."""
    from opcli.host.interrupt import clean_up

    for stopper in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stopper, signal.SIG_IGN)
    clean_up()
    try:
        os.write(2, b"opcli: interrupted\n")
    finally:
        os._exit(INTERRUPTED)


def invoke(args: list[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        opcli(args, prog_name="opcli")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Exception as error:
        if os.environ.get("OPCLI_TRACEBACK"):
            raise
        if isinstance(error, InputError):
            complain(error)
        elif isinstance(error, MemoryError):
            complain(f"out of memory ({error}). A smaller --memory may help")
        else:
            complain(f"failed: {type(error).__name__}: {error}\nOPCLI_TRACEBACK=1 shows where")
    return REFUSED


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _stop)
    if sys.argv[1:2] != ["bench"]:  # opcli brings its own threads, and idle BLAS threads spin; peers keep theirs
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # importing Numba makes many objects and no garbage
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    status = invoke(sys.argv[1:])
    # Taking Numba's objects apart one by one would add a quarter to the time of a small run.
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
