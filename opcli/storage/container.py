"""The reading interface for a file, a group or a dict: named tensors and attributes."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opcli.errors import InputError
from opcli.host import Array, Shape, plain
from opcli.storage.source import WINDOW, Source, reading
from opcli.storage.spelling import level_of, normal, sparse_names
from opcli.storage.versions import Version


class Values(NamedTuple):
    """A member of any type, text too, to be copied."""

    rows: int
    batches: Callable[[], Iterator[Any]]
    """Its rows in pieces: arrays of NumPy or of Arrow, or lists."""

    @staticmethod
    def of(source: Source) -> "Values":
        def batches() -> Iterator[Array]:
            step = max(WINDOW // max(source.row_bytes, 1), 1)
            for start in range(0, max(source.rows, 1), step):
                yield source.read(start, min(start + step, source.rows))
            source.verify()

        return Values(source.rows, batches)


class Container:
    """Named tensors and attributes: a file, a group inside one, or a dict."""

    parent: "Container | None" = None
    remote: Any = None
    """Its `RemoteBytes`, if it is at a URL."""
    single = False
    """It is one tensor, its first member, whose name need not be the one that is looked for."""

    def __init__(self, label: str, version: Version | None = None) -> None:
        self.label = label
        self.version = version
        self._sources: dict[str, Source] = {}
        self.derived: dict[str, Any] = {}
        """What its users have worked out from its members, for as long as it is open."""
        self._children: dict[str, Container] = {}
        self._spellings: dict[str, list[str]] | None = None

    def names(self) -> list[str]:
        """The names of its members, groups included."""
        raise NotImplementedError

    def _open(self, name: str) -> Source:
        raise NotImplementedError

    def _value(self, name: str) -> Any:
        """A small member of any type, text included."""
        require_scalar(self.label_of(name), self.tensor(name).shape)
        return self.tensor(name).whole()

    def attributes(self) -> list[str]:
        """The names of the attributes that are kept apart from the members."""
        return []

    def attribute(self, name: str) -> Any:
        raise KeyError(name)

    def is_group(self, name: str) -> bool:
        return False

    def __contains__(self, name: str) -> bool:
        return name in self.spellings().get(normal(name), ())

    def _child(self, name: str) -> "Container":
        """Open a member that is a group."""
        raise NotImplementedError

    def label_of_group(self, name: str) -> str:
        return f"{self.label}{'' if self.parent else ':'}/{name}"

    def group(self, path: str) -> "Container":
        """The group at a member's name, or at a path of names."""
        if path not in self._children and path in self and self.is_group(path):
            self._children[path] = child = self._child(path)
            child.parent = self
        if path in self._children:
            return self._children[path]
        if not path.strip("/"):
            return self
        found = self.locate(path)
        if found and found[0].is_group(found[1]):
            return found[0].group(found[1])
        first, _, rest = path.strip("/").partition("/")
        if rest and first in self and self.is_group(first):
            return self.group(first).group(rest)  # so that the refusal names the deepest group
        names = self.names()[:20]
        groups = ", ".join(filter(self.is_group, names))
        members = f"Its groups are: {groups}" if groups else f"It holds {', '.join(names) or 'nothing'}"
        raise InputError(f"{self.label} has no group or tensor {first!r}. {members}")

    def locate(self, path: str) -> "tuple[Container, str] | None":
        """The container that holds the member at `path`, and its name there. A name may itself hold a slash."""
        if path in self:
            return self, path
        if path.startswith("/") and self.parent:
            return self.parent.locate(path)
        if (path := path.strip("/")) in self:
            return self, path
        for end in (at for at, character in enumerate(path) if character == "/"):
            is_group = path[:end] in self and self.is_group(path[:end])
            if is_group and (found := self.group(path[:end]).locate(path[end:].lstrip("/"))):
                return found
        return None

    @property
    def folder(self) -> Path | None:
        """The local folder that its tensors lie in."""
        if self.parent:
            return self.parent.folder
        return self.version.path.parent if self.version else None

    def values(self, name: str) -> Values:
        """A member as it is stored. A format that holds more than numbers overrides it."""
        return Values.of(self.tensor(name))

    def is_ordered(self) -> bool:
        """Whether `names` gives the members in the order of their creation."""
        return False

    def why_not_dense(self, name: str) -> str:
        """If a group stands for one tensor in another form, that form and how to save it instead."""
        return ""

    def only(self, name: str) -> "Container":
        """What `FILE:tensor` means: that tensor alone, with the members that complete it."""
        return Selected(self, name)

    def note_values(self, name: str) -> None:
        """A job's plan depends on the values of this member."""

    @property
    def root(self) -> "Container":
        return self.parent.root if self.parent else self

    def identity(self) -> int:
        """A number that is equal for two names of one group."""
        return id(self)

    def release(self) -> None:
        """Let go of the tensors that were opened, with their descriptors and buffers."""
        self._sources.clear()

    def close(self) -> None:
        self.release()
        for child in self._children.values():
            child.close()
        self._children.clear()

    def spellings(self) -> dict[str, list[str]]:
        """The members by their normal names."""
        if self._spellings is None:
            self._spellings = {}
            for name in self.names():
                self._spellings.setdefault(normal(name), []).append(name)
        return self._spellings

    def tensors(self) -> list[str]:
        return [name for name in self.names() if not self.is_group(name)]

    def label_of(self, name: str) -> str:
        return f"{self.label}: {name}" if self.label else name

    def tensor(self, name: str) -> Source:
        if name not in self._sources:
            with reading(self.label_of(name)):
                self._sources[name] = self._open(name)
            self._sources[name].files.update([self.version] if self.version else [])
        return self._sources[name]

    def value(self, name: str) -> Any:
        """A member that bears an attribute's name, as a Python value."""
        self.note_values(name)
        with reading(self.label_of(name)):
            return plain(self._value(name))


def require_scalar(label: str, shape: Shape | None) -> None:
    if shape is None or math.prod(shape) != 1:
        raise InputError(f"{label} bears an attribute's name, so it must be one value, but its shape is {shape}")


class OneTensor(Container):
    """A file that holds one tensor, which is named after the file."""

    single = True

    def __init__(self, label: str, version: Version | None, name: str, source: Source) -> None:
        super().__init__(label, version)
        self._name = name
        self._source = source

    def names(self) -> list[str]:
        return [self._name]

    def _open(self, name: str) -> Source:
        return self._source


class Selected(Container):
    """One tensor of a container, with its LoD, or with its rows and height."""

    single = True

    def __init__(self, holder: Container, name: str) -> None:
        super().__init__(f"{holder.label}{'/' if holder.parent else ':'}{name}", holder.version)
        self.parent = holder
        self._holder = holder
        parts = set(map(normal, sparse_names(name)))
        self._names = [
            name,
            *(other for other in holder.tensors() if normal(other) in parts or level_of(other, name, False)),
        ]

    def names(self) -> list[str]:
        return self._names

    def _open(self, name: str) -> Source:
        return self._holder.tensor(name)
