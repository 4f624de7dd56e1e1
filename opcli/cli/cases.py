"""`opcli cases`."""

from pathlib import Path
from typing import Any

import click

from opcli import ops
from opcli.cli import options
from opcli.cli.console import print_json, show


@click.command("cases")
@click.argument("name", metavar="[OP]", required=False)
@click.option("-o", "--output", "folder", required=True, metavar="DIR", help="Gets a folder for each operator.")
@options.compat_option
@click.option("--force", is_flag=True, help="Replace files that are not earlier cases.")
@click.option("--extensions/--no-extensions", default=True, help="Also padded, 16-bit and other forms.  [default: yes]")
@click.option("--large", is_flag=True, help="Also the large cases that verify runs.")
@options.printing
def command(name: str | None, folder: str, force: bool, **given: Any) -> None:
    """Export the conformance cases as plain HDF5.

    Each file has the inputs and attributes at its root, the results in /expected/forward and /expected/grad,
    and each entry's tolerance under /tolerance.
    """
    from opcli.checks.export import Wanted, export

    wanted = Wanted(bool(given["compat"]), given["extensions"], given["large"])
    written = export([ops.find(name)[0]] if name else list(ops.operators()), Path(folder), wanted, force)
    if given["as_json"]:
        print_json(written)
    elif not given["quiet"]:
        show(["Operator", ">Cases", "Folder"], [[op, len(paths), paths[0].parent] for op, paths in written.items()])
