"""Which of an operator's tensors, or which level of its LoD, a name means."""

from collections.abc import Iterable
from typing import NamedTuple

from opcli.ops.tensors import Tensor
from opcli.storage.spelling import LevelName, level_name, level_of, normal


class Meaning(NamedTuple):
    """A declared tensor, or a level of its LoD."""

    name: str
    level: LevelName | None = None

    def __str__(self) -> str:
        return self.name if self.level is None else level_name(self.name, self.level.number)


def meaning_of(spelling: str, tensors: Iterable[Tensor]) -> Meaning | None:
    for tensor in tensors:
        if normal(spelling) in map(normal, tensor.spellings):
            return Meaning(tensor.name)
        if tensor.lod and (level := level_of(spelling, tensor.name)):
            return Meaning(tensor.name, level)
    return None
