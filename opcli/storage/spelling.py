"""How files spell names, and the parts of ragged and row-sparse tensors. Nothing above storage parses a name."""

import re
from collections.abc import Container
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

PACKED_OFFSETS = "cu_seqlens", "cu_seq_lens_q"
"""The offsets of the documents in packed rows, which run over all the leading axes."""


@lru_cache(4096)
def normal(name: str) -> str:
    """What is left of a name when case, underscores and @ do not count."""
    return name.lower().replace("_", "").replace("@", "")


class Form(Enum):
    """The ways to give a level of a LoD."""

    OFFSETS = "offsets"
    LENGTHS = "lengths"
    STARTS = "starts"  # offsets without the last


class LevelName(NamedTuple):
    number: int
    form: Form = Form.OFFSETS


def level_name(owner: str, number: int) -> str:
    return f"{owner}@LOD{number}"


@lru_cache(4096)
def level_of(member: str, owner: str, bare: bool = True) -> LevelName | None:
    """The level of `owner`'s LoD that `member` spells, if any. `bare` admits names without the owner."""
    name = normal(member)
    prefix = normal(owner)
    rest = name.removeprefix(prefix) if name.startswith(prefix) else None
    if rest and (numbered := re.fullmatch("lod([0-9]{1,3})", rest)):
        return LevelName(int(numbered[1]))
    forms = {"lod": Form.OFFSETS} | {form.value: form for form in Form}
    form = forms.get(rest or "") or (forms.get(name) if bare else None)
    return form and LevelName(0, form)


def owner_of(member: str) -> str | None:
    """The normal name of the tensor whose LoD `member` may be part of: "" for a bare name, and None if it is none."""
    found = re.fullmatch("(.*?)(?:lod[0-9]{0,3}|offsets|lengths|starts)", normal(member))
    return found and found[1]


def levels_in(tensors: Container[str], owner: str) -> list[str]:
    """The names of the levels that opcli would write for `owner` and that are there, outermost first."""
    names: list[str] = []
    while level_name(owner, len(names)) in tensors:
        names.append(level_name(owner, len(names)))
    return names


def sparse_names(owner: str) -> tuple[str, str]:
    """The names of a row-sparse tensor's row numbers and of its height."""
    return f"{owner}@ROWS", f"{owner}@HEIGHT"


def natural(name: str) -> list[str | int]:
    """A sort key under which step_9 comes before step_10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,100})", name))]


def words(name: str) -> set[str]:
    """The words of a name in any style, in lower case and without a plural's s."""
    return {word.lower().removesuffix("s") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
