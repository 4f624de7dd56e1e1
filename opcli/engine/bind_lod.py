"""Finds the LoD of a bound tensor."""

from opcli.engine.bind import Binding
from opcli.engine.names import Member, lod_name, normal, only
from opcli.engine.offsets import Offsets
from opcli.errors import InputError
from opcli.storage.source import Container

LENGTHS = "@LENGTHS"


def _in(binding: Binding, container: Container, owner: str, bare: bool, name: str) -> dict[str, Member]:
    """The levels of `owner` in one container, as {"@LOD0": ...} or {"@LENGTHS": ...}."""
    candidates: dict[str, list[str]] = {}
    for member in container.names():
        level = lod_name(member, owner, bare)
        if level and member not in binding.request.ignore and not container.is_group(member):
            candidates.setdefault("@LOD0" if level == LENGTHS else level, []).append(member)
    found = {}
    for level, members in candidates.items():
        if name + level not in binding.explicit:
            exact = [member for member in members if member == owner + level]
            chosen = only(container, name + level, exact or members)
            assert chosen
            found[lod_name(chosen.name, owner)] = chosen
    return found


def find_lod(binding: Binding, name: str) -> list[Offsets]:
    """The levels, outermost first. What is named after the dataset itself comes before what fits its role."""
    member = binding.members[name]
    levels = {key.removeprefix(name): found for key, found in binding.explicit.items() if key.startswith(name + "@L")}
    if not levels and f"{name}@LOD0" in binding.left_out:
        return []
    if LENGTHS not in levels:
        in_its_role = member.container in binding.containers and normal(member.name) == normal(name)
        beside, own = _in(binding, member.container, member.name, in_its_role, name), member.source.lod
        if own and not levels:
            if not beside:
                return [Offsets(level, False) for level in own]
            for level, rival in beside.items():
                if not rival.name.startswith(member.name + "@LOD"):
                    raise InputError(
                        f"{rival.source.label} and {own[0].label} each give the offsets of {name}. "
                        f"Choose with --input {name}{level}={rival.name}, or with --ignore {rival.name}"
                    )
        for container in (*binding.containers, member.container):
            beside = beside or _in(binding, container, name, True, name)
        levels = beside | levels
    binding.used.update(levels.values())
    if LENGTHS in levels and len(levels) > 1:
        raise InputError(f"{levels[LENGTHS].source.label} gives the lengths of one level, but {name} has offsets too")
    if LENGTHS in levels:
        return [Offsets(levels[LENGTHS].source, True)]
    wanted = [f"@LOD{level}" for level in range(len(levels))]
    for level in wanted:
        if level not in levels:
            raise InputError(f"{levels[max(levels)].source.label} is there, but {name}{level} is missing")
    return [Offsets(levels[level].source, False) for level in wanted]
