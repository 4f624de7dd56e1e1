"""Finds the biases that belong to a weight, by the names that frameworks give to a model's tensors."""

import math
import re
from collections.abc import Iterator, Mapping

from opcli.errors import InputError
from opcli.storage.files import Files
from opcli.storage.members import Member, answering
from opcli.storage.source import Container

BIAS = re.compile(r"(|.*[._/])(?:b|bias|biases|b_?\d+|bias_?\d+)(?::0)?(?:\.npy)?|(.*)bias", re.IGNORECASE)
WEIGHT = re.compile(r"(|.*[._/])(?:w|weight|weights|kernel|gamma|scale|w_?\d+)(?::0)?(?:\.npy)?", re.IGNORECASE)


def _shape(member: Member) -> tuple[int, ...] | None:
    try:
        return member.source.shape
    except InputError:
        return None


class Layers:
    """The biases among some tensors, sorted so that those of a given table are found without a search."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        """`members` are by their paths."""
        weights = {found[1].lower(): member for path, member in members.items() if (found := WEIGHT.fullmatch(path))}
        self.by_stem: dict[str, list[Member]] = {}
        self.orphans: dict[int, dict[str, Member]] = {}
        """The biases without a weight, by their length and their name."""
        self.of_heads: dict[tuple[int, ...], dict[str, Member]] = {}
        """The biases of output layers, by the shape of the layer's weight and their name."""
        for path, member in members.items():
            if not (found := BIAS.fullmatch(path)):
                continue
            stem = (found[1] if found[1] is not None else found[2]).lower()
            self.by_stem.setdefault(stem, []).append(member)
            if stem not in weights:
                self.orphans.setdefault(_length(member), {}).setdefault(member.name, member)
            elif re.search("head|decoder|output", stem):
                shape = _shape(weights[stem]) or ()
                if shape[:1] == (_length(member),) and shape[0] != shape[-1]:
                    self.of_heads.setdefault(shape, {}).setdefault(member.name, member)


def _length(member: Member) -> int:
    """The length of a vector, a row or a column. Anything else gives −1."""
    shape = _shape(member) or ()
    return math.prod(shape) if len(shape) == 1 or (len(shape) == 2 and 1 in shape) else -1


def _layers_in(container: Container) -> Layers:
    if "own" not in container.derived:
        container.derived["own"] = Layers({name: Member(container, name) for name in container.tensors()})
    return container.derived["own"]


def _layers_below(container: Container) -> Layers:
    if "below" not in container.derived:
        groups = {name: container.group(name) for name in container.names() if container.is_group(name)}
        members = {f"{name}/{each}": Member(group, each) for name, group in groups.items() for each in group.tensors()}
        container.derived["below"] = Layers(members)
    return container.derived["below"]


def biases_of(table: Member, bias_name: str, files: Files) -> Iterator[Member]:
    """The vectors of the table's height that are named like a bias, unless another layer's weight owns them."""
    container = table.container
    shape = table.source.shape
    weight = WEIGHT.fullmatch(table.name)
    folder = files.neighbours(container.version.path) if container.single and container.version else None
    for holder in filter(None, (container, folder)):
        yield from (Member(holder, name) for name in answering(holder, [bias_name]))
        for member in _layers_in(holder).by_stem.get(weight[1].lower(), ()) if weight else ():
            if _shape(member) is None or (_length(member),) == shape[:1]:
                yield member
    if container.single or not shape:  # a folder may hold anything
        return
    for layers in (_layers_in(container), *([_layers_below(container.parent)] if container.parent else [])):
        yield from layers.orphans.get(shape[0], {}).values()
        if "emb" in table.name.lower() or "wte" in table.name:  # a head may be a copy of the embedding
            yield from layers.of_heads.get(shape, {}).values()
