"""The value of each attribute, and where it came from: a flag, else a file, else the default."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opcli.engine.bind.names import answering
from opcli.engine.request import Request
from opcli.errors import Either, InputError, Option, Words
from opcli.ops.declare import Attribute
from opcli.storage.source import Container, plain
from opcli.storage.spelling import normal

TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Setting(NamedTuple):
    value: Any
    origin: str


def _convert(kind: type, value: Any) -> Any:
    if kind is list:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(item).strip() for item in items]
    if isinstance(value, str):
        value = value.strip(" \t\r\n\0")
        if kind in (bool, str):
            return TRUTHS[value.lower()] if kind is bool else value
        with contextlib.suppress(ValueError):
            return kind(value)
        value = float(value)
    if kind is str or (kind is not float and kind(value) != value):
        raise ValueError(value)
    return kind(value)


def parse(attribute: Attribute, given: Any, where: Words) -> Any:
    def refusal(wanted: str) -> InputError:
        return InputError(where, f" is {given!r}, but it must be {wanted}")

    try:
        value = _convert(attribute.type, plain(given))
    except (ValueError, TypeError, KeyError, OverflowError):
        raise refusal(WANTED[attribute.type]) from None
    if attribute.choices:
        if value.upper() not in attribute.choices:
            raise refusal(f"one of {', '.join(attribute.choices)}")
        return attribute.choices[value.upper()]
    if attribute.type is int and not max(attribute.least, -(2**63)) <= value < 2**63:
        raise refusal(f"at least {attribute.least}" if -(2**63) <= value < 2**63 else "within 64 bits")
    return value


def from_flag(attribute: Attribute, given: Any) -> Any:
    if (
        type(given) is attribute.type is int and attribute.least <= given and abs(given) < 2**63
    ):  # as a seed is, in each call
        return given
    return parse(attribute, given, Either(f"{attribute.name} ({attribute.flag})", attribute.name))


def lineage(containers: Sequence[Container]) -> Iterator[Container]:
    for container in containers:
        ancestor: Container | None = container
        while ancestor:
            yield ancestor
            ancestor = ancestor.parent


def _from_files(attribute: Attribute, containers: Sequence[Container]) -> Setting | None:
    for container in lineage(containers):
        found = [
            (key, container.attribute(key)) for key in container.attributes() if normal(key) == normal(attribute.name)
        ]
        found += [(key, container.value(key)) for key in answering(container, [attribute.name])]
        found = [pair for pair in found if pair[0] == attribute.name] or found
        values = [parse(attribute, value, container.label_of(key)) for key, value in found]
        if len(set(map(repr, values))) > 1:
            raise InputError(
                f"{container.label_of(attribute.name)} is given twice, as {values[0]} and {values[1]}. Choose with ",
                Option(attribute.name),
            )
        if values:
            return Setting(values[0], container.label or "input")
    return None


def resolve(request: Request, containers: Sequence[Container]) -> dict[str, Setting]:
    settings = {}
    for attribute in request.operator.attributes:
        found = None
        if request.flags.get(attribute.name) is not None:
            found = Setting(from_flag(attribute, request.flags[attribute.name]), "flag")
        elif attribute.from_files and normal(attribute.name) not in map(normal, request.ignore):
            found = _from_files(attribute, containers)
        settings[attribute.name] = found or Setting(attribute.default, "default")
    return settings
