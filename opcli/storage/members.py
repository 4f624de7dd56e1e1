"""Which member of a container answers to a name."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from opcli.errors import Either, InputError
from opcli.storage.container import Container
from opcli.storage.source import Source
from opcli.storage.spelling import normal

MOST_LISTED = 20


class Member(NamedTuple):
    """A tensor that has been found. It is opened only if it is used, so an unused one may be anything."""

    container: Container
    name: str

    @property
    def source(self) -> Source:
        return self.container.tensor(self.name)


def answering(container: Container, names: Iterable[str], hidden: Collection[str] = ()) -> list[str]:
    found = (member for name in dict.fromkeys(map(normal, names)) for member in container.spellings().get(name, ()))
    return sorted(member for member in found if member not in hidden and not container.is_group(member))


def only(container: Container, name: str, candidates: list[str]) -> Member | None:
    """The one candidate for `name`, where the exact name beats the others."""
    if name not in candidates and len(candidates) > 1:
        raise InputError(
            f"{container.label_of(' and '.join(candidates))} each answer to {name}. Choose one",
            Either(f", as with --input {name}={candidates[0]}", " by its name"),
        )
    return Member(container, name if name in candidates else candidates[0]) if candidates else None


def listing(names: list[str]) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return (", ".join(names[:MOST_LISTED]) or "nothing") + more
