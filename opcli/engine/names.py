"""Which member of a container answers to a name."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from opcli.errors import InputError
from opcli.ops.declare import Tensor
from opcli.storage.source import Container, Source

MOST_LISTED = 20


@dataclass(frozen=True)
class Member:
    """A tensor that has been found. It is opened only if it is used, so an unused one may be anything."""

    container: Container
    name: str

    @property
    def source(self) -> Source:
        return self.container.tensor(self.name)


@lru_cache(4096)
def normal(name: str) -> str:
    """What is left of a name when case, underscores and @ do not count."""
    return name.lower().replace("_", "").replace("@", "")


def answering(container: Container, names: Iterable[str], hidden: Collection[str] = ()) -> list[str]:
    wanted = set(map(normal, names))
    return [
        member
        for member in container.names()
        if normal(member) in wanted and member not in hidden and not container.is_group(member)
    ]


def only(container: Container, name: str, candidates: list[str]) -> Member | None:
    """The one candidate for `name`, where the exact name beats the others."""
    if name not in candidates and len(candidates) > 1:
        raise InputError(
            f"{container.label_of(' and '.join(candidates))} each answer to {name}. "
            f"Choose one, as with --input {name}={candidates[0]}"
        )
    return Member(container, name if name in candidates else candidates[0]) if candidates else None


def lod_name(member: str, owner: str, bare: bool = True) -> str:
    """`@LOD2` or `@LENGTHS` if `member` spells that for `owner`, else "". `bare` admits names without the owner."""
    prefix = re.escape(normal(owner))
    if numbered := re.fullmatch(prefix + "lod([0-9]{1,3})", normal(member)):
        return f"@LOD{int(numbered[1])}"
    if single := re.fullmatch(f"(?:{prefix}){'?' * bare}(lod|offsets|lengths)", normal(member)):
        return "@LENGTHS" if single[1] == "lengths" else "@LOD0"
    return ""


def declared_name(spelling: str, tensors: Iterable[Tensor]) -> str:
    """The tensor, or the level of its LoD, that `spelling` means, or "" if it means none."""
    for tensor in tensors:
        if normal(spelling) in map(normal, (tensor.name, *tensor.also)):
            return tensor.name
        if tensor.lod and (level := lod_name(spelling, tensor.name)):
            return tensor.name + level
    return ""


def listing(names: list[str]) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return (", ".join(names[:MOST_LISTED]) or "nothing") + more
