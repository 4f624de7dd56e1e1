"""`opcli ops`."""

from typing import Any

import click

from opcli import ops
from opcli.cli import options
from opcli.cli.console import print_json, say, show, text
from opcli.ops.declare import Operator
from opcli.ops.tensors import Tensor


def _as_data(operator: Operator) -> dict[str, Any]:
    def described(tensors: tuple[Tensor, ...]) -> list[dict[str, Any]]:
        return [
            {"name": t.name, "shape": t.shape.split(), "type": t.kind.value, "optional": t.optional, "help": t.help}
            for t in tensors
        ]

    keys = "inputs", "outputs", "grad_inputs", "grad_outputs"
    return {
        "name": operator.name,
        "aliases": operator.aliases,
        "summary": operator.summary,
        "formula": operator.formula,
        **{key: described(tensors) for key, (_, tensors) in zip(keys, options.sections(operator), strict=False)},
        "attributes": [
            {"name": a.name, "flag": a.flag, "type": a.type.__name__, "default": a.default, "help": a.help}
            for a in operator.attributes
        ],
    }


def _show(operator: Operator) -> None:
    say(text(operator.name, "bold"), *(f"(or {alias})" for alias in operator.aliases))
    say(operator.summary)
    say()
    for line in operator.formula.splitlines():
        say(text("  " + line, "cyan"))
    for title, tensors in options.sections(operator):
        rows = [[t.name, options.shape_of(t), t.kind.value, options.help_of(t)] for t in tensors]
        show([title, "Shape", "Type", ""], rows)
    rows = [[a.flag, "" if a.default is None else options.default_of(a), a.help] for a in operator.attributes]
    show(["Attribute", "Default", ""], rows)


@click.command("ops", short_help="List the operators, or describe one.")
@click.argument("name", metavar="[OP]", required=False)
@options.json_option
def command(name: str | None, as_json: bool) -> None:
    """List the operators, or show one's tensors, attributes and formula."""
    if name:
        operator = ops.find(name)[0]
        return print_json(_as_data(operator)) if as_json else _show(operator)
    if as_json:
        return print_json([_as_data(operator) for operator in ops.operators()])
    rows = [[text(op.name, "bold"), "yes" if op.differentiated else "no", op.summary] for op in ops.operators()]
    show(["Operator", "Gradient", ""], rows)
