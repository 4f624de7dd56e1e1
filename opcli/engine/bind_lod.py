"""Finds the LoD of a bound tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from opcli.engine.bind import Binding
from opcli.engine.names import Member, only
from opcli.errors import InputError
from opcli.storage.source import Container, Source
from opcli.storage.spelling import Form, Level, level_name, level_of, normal


class Found(NamedTuple):
    source: Source
    form: Form
    member: Member | None = None
    """None if it is stored with the tensor itself."""


def _in(binding: Binding, container: Container, owner: str, bare: bool, name: str) -> dict[Level, Member]:
    """The levels of `owner` in one container, but for those that `--input` gives for `name`."""
    candidates: dict[int, list[str]] = {}
    for member in container.names():
        level = level_of(member, owner, bare)
        if level and member not in binding.request.ignore and not container.is_group(member):
            candidates.setdefault(level.number, []).append(member)
    found = {}
    for number, members in candidates.items():
        if level_name(name, number) not in map(str, binding.explicit):
            exact = [member for member in members if member == level_name(owner, number)]
            chosen = only(container, level_name(name, number), exact or members)
            assert chosen
            found[level_of(chosen.name, owner) or Level(number)] = chosen
    return found


def find_lod(binding: Binding, name: str, own: Sequence[Source]) -> list[Found]:
    """The levels, outermost first. What is named after the dataset itself comes before what fits its role."""
    member = binding.members[name]
    levels = {
        meaning.level: found for meaning, found in binding.explicit.items() if meaning.name == name and meaning.level
    }
    if not levels and level_name(name, 0) in binding.left_out:
        return []
    if all(level.form is Form.OFFSETS for level in levels):
        in_its_role = member.container in binding.containers and normal(member.name) == normal(name)
        is_supplied = member.container in binding.supplements
        beside = _in(binding, member.container, member.name, in_its_role and not is_supplied, name)
        if own and not levels:
            if not beside:
                return [Found(level, Form.OFFSETS) for level in own]
            for level, rival in beside.items():
                if rival.name != level_name(member.name, level.number):
                    raise InputError(
                        f"{rival.source.label} and {own[0].label} each give the offsets of {name}. "
                        f"Choose with --input {level_name(name, level.number)}={rival.name}, or "
                        f"with --ignore {rival.name}"
                    )
        if not beside:
            offers = {container: _in(binding, container, name, True, name) for container in binding.containers}
            first = binding.first(level_name(name, 0), (next(iter(offer.values()), None) for offer in offers.values()))
            beside = offers[first.container] if first else _in(binding, member.container, name, True, name)
        levels = beside | levels
    ordered = sorted(levels, key=lambda level: level.number)
    for at, level in enumerate(ordered):
        if level.form is not Form.OFFSETS and len(levels) > 1:
            raise InputError(
                f"{levels[level].source.label} gives the {level.form.value} of one level, but {name} has offsets too"
            )
        if level.number != at:
            raise InputError(f"{levels[ordered[-1]].source.label} is there, but {level_name(name, at)} is missing")
    return [Found(levels[level].source, level.form, levels[level]) for level in ordered]
