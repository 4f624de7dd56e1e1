"""Finds the biases and other tensors that belong to a weight, by the names that frameworks give them."""

import math
import re
from collections.abc import Iterator, Mapping

from opcli.errors import InputError
from opcli.storage.container import Container
from opcli.storage.files import Files
from opcli.storage.members import Member, answering
from opcli.storage.spelling import words

BIAS = re.compile(r"(|.*[._/])(?:b|bias|biases|b_?\d+|bias_?\d+)(?::0)?(?:\.npy)?|(.*)bias", re.IGNORECASE)
WEIGHT = re.compile(r"(|.*[._/])(?:w|weight|weights|kernel|gamma|scale|w_?\d+)(?::0)?(?:\.npy)?", re.IGNORECASE)

INSIDE_A_HEAD = r"(?i)(.*(?:head|predictions)[./])[^./]+[./]"
RECORDED = words("grad gradient input output out tmp activation logit loss label")
OPTIMISER_STATE = words("moment momentum velocity avg acc square adam m v step ema master")
QUANTISATION = words("scale zero quant absmax lora mask")


def shape_of(member: Member) -> tuple[int, ...] | None:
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
                shape = shape_of(weights[stem]) or ()
                if shape[:1] == (_length(member),) and shape[0] != shape[-1]:
                    self.of_heads.setdefault(shape, {}).setdefault(member.name, member)


def _length(member: Member) -> int:
    """The length of a vector, a row or a column. Anything else gives −1."""
    shape = shape_of(member) or ()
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


def holders_beside(container: Container, files: Files) -> list[Container]:
    """The container, and for a one-tensor file those that lie beside it."""
    folder = files.neighbours(container.version.path) if container.single and container.version else None
    return [container, folder] if folder else [container]


def is_a_record(name: str) -> bool:
    """Whether a name is that of an output, a gradient or an optimiser's state, which change no result."""
    found = words(name)
    return bool(found & (RECORDED | OPTIMISER_STATE)) and not found & QUANTISATION


def _layer(name: str, is_grouped: bool) -> str | None:
    """What the names of a weight's layer begin with. A layer inside a head stands for the whole head."""
    found = WEIGHT.fullmatch(name)
    if not found or not (found[1].endswith((".", "/")) or (is_grouped and name.startswith(("weight", "kernel")))):
        return None
    head = re.fullmatch(INSIDE_A_HEAD, found[1])
    return head[1] if head else found[1]


def _without_adapter(name: str) -> str:
    """The name that a tensor had before PEFT wrapped its model."""
    return name.removeprefix("base_model.model.").replace("base_layer.", "")


def same_layer(holder: Container, weight: str, is_grouped: bool) -> Iterator[str]:
    """The tensors that take part in the layer of a weight. If `is_grouped`, the holder is a group for one layer."""
    weight = _without_adapter(weight)
    layer = _layer(weight, is_grouped)
    for member in holder.tensors():
        name = _without_adapter(member)
        if layer is not None and name.startswith(layer):
            rest = name.removeprefix(layer)
            if rest.endswith((".weight", ".bias")) or not is_a_record(rest):
                yield member
        elif name.startswith(f"{weight}_") and words(name.removeprefix(weight)) & QUANTISATION:
            yield member


def biases_of(table: Member, bias_name: str, files: Files) -> Iterator[Member]:
    """The vectors of the table's height that are named like a bias, unless another layer's weight owns them."""
    container = table.container
    shape = table.source.shape
    weight = WEIGHT.fullmatch(table.name)
    for holder in holders_beside(container, files):
        yield from (Member(holder, name) for name in answering(holder, [bias_name]))
        for member in _layers_in(holder).by_stem.get(weight[1].lower(), ()) if weight else ():
            if shape_of(member) is None or (_length(member),) == shape[:1]:
                yield member
    if container.single or not shape:  # a folder may hold anything
        return
    for layers in (_layers_in(container), *([_layers_below(container.parent)] if container.parent else [])):
        yield from layers.orphans.get(shape[0], {}).values()
        if "emb" in table.name.lower() or "wte" in table.name:  # a head may be a copy of the embedding
            yield from layers.of_heads.get(shape, {}).values()
