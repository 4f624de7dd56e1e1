"""The value of each attribute, and where it came from: a flag, else a file, else the model, else the default."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opcli.engine.request import Request
from opcli.errors import InputError, Option
from opcli.ops.attributes import Attribute
from opcli.storage.container import Container
from opcli.storage.members import answering
from opcli.storage.spelling import normal


class Setting(NamedTuple):
    value: Any
    origin: str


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
        values = [attribute.parse(value, container.label_of(key)) for key, value in found]
        if len(set(map(repr, values))) > 1:
            raise InputError(
                f"{container.label_of(attribute.name)} is given twice, as {values[0]} and {values[1]}. Choose with ",
                Option(attribute.name),
            )
        if values:
            return Setting(values[0], container.label or "input")
    return None


def resolve(request: Request, containers: Sequence[Container], of_model: Mapping[str, Setting]) -> dict[str, Setting]:
    settings = {}
    for attribute in request.operator.attributes:
        found = None
        if request.flags.get(attribute.name) is not None:
            found = Setting(attribute.from_flag(request.flags[attribute.name]), "flag")
        elif attribute.from_files and normal(attribute.name) not in map(normal, request.ignore):
            found = _from_files(attribute, containers) or of_model.get(attribute.name)
        settings[attribute.name] = found or Setting(attribute.default, "default")
    return settings
