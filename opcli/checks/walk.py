"""Going through a file's groups and tensors, and finding each tensor's LoD."""

import contextlib
import math
from collections.abc import Iterator
from functools import cache, lru_cache

from opcli import ops
from opcli.errors import InputError
from opcli.storage.container import Container
from opcli.storage.files import in_order
from opcli.storage.offsets import Offsets, checked_levels
from opcli.storage.output import RECORD
from opcli.storage.source import Source
from opcli.storage.spelling import Form, LevelName, level_of, normal, owner_of


def groups(
    container: Container, path: str = "", above: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Container]]:
    """The container and every group below it, in order. A link back up is not followed."""
    yield path, container
    above |= {container.identity()}
    for name in in_order(container):
        if container.is_group(name) and container.group(name).identity() not in above:
            yield from groups(container.group(name), f"{path}{name}/", above)


@cache
def _attribute_names() -> set[str]:
    return {normal(name) for name in RECORD} | {normal(a.name) for op in ops.operators() for a in op.attributes}


def is_attribute(container: Container, name: str) -> bool:
    """Whether a member is one value under an attribute's name, as NPZ keeps its attributes."""
    if normal(name) not in _attribute_names():
        return False
    try:
        container.value(name)
    except InputError:
        return False
    return True


def tensors(container: Container) -> list[str]:
    return [name for name in in_order(container) if not container.is_group(name) and not is_attribute(container, name)]


class Lods:
    """The LoD of each tensor of a group, however it is stored."""

    def __init__(self, group: Container) -> None:
        self.group = group
        self._members = dict[str, list[str]]()
        for name in group.tensors():
            if (owner := owner_of(name)) is not None:
                self._members.setdefault(owner, []).append(name)

    def named(self, owner: str) -> dict[LevelName, str]:
        """The members that bear the tensor's name, or with "" the bare ones, outermost level first."""
        found = {level: name for name in self._members.get(normal(owner), ()) if (level := level_of(name, owner))}
        return dict(sorted(found.items(), key=lambda pair: pair[0].number))

    def _stored(self, owner: str) -> list[tuple[Source, Form]]:
        return [(self.group.tensor(name), level.form) for level, name in self.named(owner).items()]

    def of(self, name: str) -> list[Offsets]:
        """One that belongs to the tensor must be right. A bare `offsets` is taken where it fits."""
        source = self.group.tensor(name)
        if own := self._stored(name) or [(level, Form.OFFSETS) for level in source.lod]:
            for axes in range(2, len(source.shape)):  # packed rows keep their leading axes
                with contextlib.suppress(InputError):
                    if (rows := math.prod(source.shape[:axes])) != source.rows:
                        return checked_levels(name, rows, own)
            return checked_levels(name, source.rows, own)
        if self._members and owner_of(name) is None:
            with contextlib.suppress(InputError):
                return checked_levels(
                    name, source.rows, self._stored(normal(name).removesuffix("grad")) or self._stored("")
                )
        return []


@lru_cache(4)
def lods(group: Container) -> Lods:
    return Lods(group)
