"""The options that commands share, and the flags that follow from an operator's declaration."""

import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from opcli import ops
from opcli.errors import InputError
from opcli.host.memory import parse_size
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Operator
from opcli.ops.tensors import Tensor

F = TypeVar("F", bound=Callable[..., Any])
ATTRIBUTE = "attribute_"  # keeps an operator's flags apart from the command's own


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def tolerance(given: str) -> float:
    if not 0 <= float(given) < float("inf"):
        raise ValueError(f"{given} is not a finite number of 0 or more")
    return float(given)


def names(given: str) -> tuple[str, ...]:
    return tuple(given.split(","))


def report_file(given: str) -> str:
    from opcli.storage.output import check_report

    check_report(Path(given))
    return given


junit_option: Callable[[Any], Any] = click.option(
    "--junit", type=report_file, metavar="FILE", help="Also write a JUnit XML report."
)
json_option: Callable[[Any], Any] = click.option("--json", "as_json", is_flag=True, help="Print strict JSON alone.")
printing: Callable[[Any], Any] = together(
    json_option, click.option("-q", "--quiet", is_flag=True, help="Print no report and no progress bar.")
)
device_option: Callable[[Any], Any] = click.option(
    "--device", type=click.Choice(["cpu", "gpu"]), default="cpu", show_default=True
)
compat_option: Callable[[Any], Any] = click.option(
    "--compat", type=click.Choice(["paddle"]), help="Give Paddle's results where Paddle is wrong."
)
threads_option: Callable[[Any], Any] = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="[default: the cores that this process may use]"
)
memory_option: Callable[[Any], Any] = click.option(
    "--memory", type=parse_size, metavar="SIZE", help="The budget for blocks in flight, as 64M or 2G.  [default: 128M]"
)
machine: Callable[[Any], Any] = together(device_option, threads_option, memory_option, compat_option)
binding: Callable[[Any], Any] = together(
    click.option(
        "-i",
        "--input",
        "bindings",
        multiple=True,
        metavar="NAME=SOURCE",
        help="Bind a tensor to a dataset of the input, to FILE:dataset, or to a one-tensor file.",
    ),
    click.option("--with", "supplements", multiple=True, metavar="FILE", help="Supply what the input lacks."),
    click.option("--model", metavar="FOLDER", help="Take the head, or the way to pool, from a model's folder."),
    click.option("--target-model", metavar="FOLDER", help="As --model, for the Target tensors."),
    click.option("--ignore", multiple=True, metavar="NAME", help="Leave a tensor or an attribute out on purpose."),
    click.option("--uint16", type=click.Choice(["bfloat16", "integer"]), help="What uint16 data stands for."),
)


def request_from(name: str, options: dict[str, Any]) -> Any:
    """The `Request` that these options make. It takes them out of `options`."""
    from opcli.engine.request import Request

    flags = {key.removeprefix(ATTRIBUTE): options.pop(key) for key in list(options) if key.startswith(ATTRIBUTE)}
    given = {item.name: options.pop(item.name) for item in fields(Request) if item.name in options}
    return Request(name, flags=present(flags), **present(given))


def present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def shape_of(tensor: Tensor) -> str:
    return "[2]" if tensor.shape == "*" else f"[{', '.join(tensor.shape.split())}]"


def help_of(tensor: Tensor) -> str:
    prefix = "On request: " if tensor.on_request else "Optional: " if tensor.optional else ""
    return prefix + tensor.help


def default_of(attribute: Attribute) -> str:
    return str(attribute.default).lower() if isinstance(attribute.default, bool) else str(attribute.default)


def _flag(attribute: Attribute, taken: set[str]) -> click.Option:
    flag = "--op-" + attribute.flag[2:] if attribute.flag in taken else attribute.flag
    text = attribute.help + ("" if attribute.default is None else f"  [default: {default_of(attribute)}]")
    if attribute.type is bool:
        return click.Option([f"{flag}/--no-{flag[2:]}", ATTRIBUTE + attribute.name], default=None, help=text)
    if attribute.choices:
        text = f"{', '.join(dict.fromkeys(attribute.choices.values()))}. {text}"
    metavar = {int: "N", float: "X", list: "A,B,...", str: "NAME"}[attribute.type]
    return click.Option([flag, ATTRIBUTE + attribute.name], metavar=metavar, help=text)


class OperatorCommand(click.Command):
    """A command whose first argument names an operator, which adds its own flags and help."""

    def _operator(self, args: list[str]) -> Operator | None:
        valued = {flag for p in self.params if isinstance(p, click.Option) and not p.is_flag for flag in p.opts}
        words = [arg for before, arg in zip(["", *args], args, strict=False) if before not in valued and arg[:1] != "-"]
        for word in words:
            try:
                return ops.find(word)[0]
            except InputError:
                if word == args[0]:
                    raise
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        operator = ctx.meta["operator"] = self._operator(args)
        taken = {flag for param in self.params for flag in param.opts}
        ctx.meta["flags"] = [_flag(attribute, taken) for attribute in operator.attributes] if operator else []
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*ctx.meta.get("flags", []), *super().get_params(ctx)]

    def get_help(self, ctx: click.Context) -> str:
        """Click would send UTF-8 to a terminal that takes only ASCII."""
        encoding = sys.stdout.encoding or "utf-8"
        return super().get_help(ctx).encode(encoding, "marks").decode(encoding)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        operator = ctx.meta.get("operator")
        super().format_help_text(ctx, formatter)
        if operator is None:
            with formatter.section("Operators (add --help after one for its flags and tensors)"):
                formatter.write_dl([(known.name, known.summary) for known in ops.operators()])
            return
        formatter.write_paragraph()
        formatter.write_text(f"{operator.name}: {operator.summary}")
        for title, tensors in sections(operator):
            with formatter.section(title):
                formatter.write_dl([(f"{t.name} {shape_of(t)}", help_of(t)) for t in tensors])


def sections(operator: Operator) -> list[tuple[str, tuple[Tensor, ...]]]:
    forward = [("Reads", operator.inputs), ("Writes", operator.outputs)]
    if not operator.differentiated:
        return forward
    return [
        *forward,
        ("--grad also reads", (operator.incoming, *operator.stored)),
        ("--grad writes", operator.gradients),
    ]
