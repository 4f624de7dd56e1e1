"""`opcli inspect`."""

import sys
from typing import TYPE_CHECKING

import click
import numpy as np

from opcli.cli import DIFFERS, REFUSED, complain, options
from opcli.cli.console import histogram, print_json, say, shape, show, text

if TYPE_CHECKING:
    from opcli.checks.inspect import GroupInfo

LONGEST_VALUE = 400  # characters


def _number(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


def _show(group: "GroupInfo") -> None:
    say(text(group.group, "bold"))
    rows = []
    for info in group.tensors:
        rows.append([info.name, "" if info.shape is None else shape(info.shape), info.dtype])
        if found := info.statistics:
            counts = [text(f"{count:,}", "red" if count else "") for count in (found.nan, found.inf)]
            rows[-1] += [*map(_number, (found.min, found.max, found.mean)), *counts]  # type: ignore[list-item]
    show(["Tensor", ">Shape", "Type", ">Min", ">Max", ">Mean", ">NaN", ">Inf"], rows)
    if any(info.storage not in ("", "contiguous") for info in group.tensors):
        show(["Tensor", "Storage"], [[info.name, info.storage] for info in group.tensors if info.storage])
    elif group.tensors:
        say(text("storage: contiguous", "dim"))
    for info in group.tensors:
        if info.note and not info.refused:
            say(text(info.note, "yellow"))
        for level in info.lod:
            say()
            spread = f", of {level.shortest:,} to {level.longest:,} (mean {level.mean:.4g})" if level.sequences else ""
            say(text(f"{level.name}:", "bold"), f"{level.sequences:,} sequences{spread}")
            histogram("Length", level.histogram)
    show(["Attribute", "Value"], [[name, str(value)[:LONGEST_VALUE]] for name, value in group.attributes.items()])
    if group.fits:
        say()
        say(text("Operators that fit", "bold"))
    for fit in group.fits:
        say(text(fit.command, "cyan"))
    say()


@click.command("inspect", short_help="Show what a file holds, and the operators that fit it.")
@click.argument("file")
@click.option("--check-finite", is_flag=True, help="Only name the first NaN, infinity or +-1e20, and exit with 1.")
@options.printing
def command(file: str, check_finite: bool, as_json: bool, quiet: bool) -> None:
    """Show a file's tensors, LoD, attributes and statistics, and the operators that fit it.

    FILE may be FILE:/group, or a pattern such as dump.h5:/step_*.
    """
    from opcli.checks import inspect
    from opcli.storage.files import Files

    with Files() as files:
        if check_finite:
            finding, count = inspect.check_finite(file, files)
            if as_json:
                print_json({"finite": not finding, "tensors": count, "first": finding})
            elif finding and not quiet:
                within = "".join(f", in sequence {at}" for at in finding.sequence[-1:])
                within += "".join(f" of outer sequence {at}" for at in finding.sequence[-2::-1])
                say(f"{finding.group}: {finding.tensor}{finding.position} is {finding.value!s}{within}")
            elif not quiet:
                say(f"{count:,} tensors hold no NaN, infinity or ±1e20")
            sys.exit(DIFFERS if finding else 0)
        groups = []
        for group in inspect.each_group(file, files):
            groups.append(inspect.describe(group, files))
            if not as_json and not quiet:
                _show(groups[-1])
    if as_json:
        print_json({"groups": groups})
    refusals = [info.note for group in groups for info in group.tensors if info.refused]
    for note in refusals:
        complain(note)
    sys.exit(REFUSED if refusals else 0)
