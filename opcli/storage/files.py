"""The files that a run has open, and the group or tensor that `FILE:/group` means."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from opcli.errors import InputError
from opcli.storage.container import Container
from opcli.storage.formats import SUFFIXES, open_file
from opcli.storage.spelling import natural
from opcli.storage.urls import refuse_url
from opcli.storage.versions import Version


class Location(NamedTuple):
    path: Path
    inside: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.inside}" if self.inside else str(self.path)


def stem(path: Path) -> str:
    """Without the extension of a format. What follows the dot in `fc_0.tmp_0` is part of the name."""
    path = Path(os.path.abspath(path))
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def _open(path: Path) -> Container:
    if not os.path.isdir(path):
        return open_file(path)
    from opcli.storage.folder import Folder

    return Folder(path)


class Files:
    """Open files, each opened once. One that is not `shared` stays open only until the next such one."""

    def __init__(self, folder: str = "") -> None:
        """Relative paths start from `folder`."""
        self._folder = folder
        self._open = dict[Path | str, Container]()
        self._passing: Path | None = None
        self.seen: dict[str, tuple[int, ...]] = {}
        """The state in which each file was first read, by its absolute path."""

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for container in self._open.values():
            container.close()
        self._open.clear()

    def parse(self, text: str) -> Location:
        """Split `FILE:inside` after the longest path that exists."""
        for end in (len(text), *(at for at in reversed(range(len(text))) if text[at] == ":")):
            if end and os.path.exists(path := os.path.join(self._folder, text[:end])):
                return Location(Path(path), text[end + 1 :])
        refuse_url(text)
        return Location(Path(self._folder, text))

    def file(self, path: Path, shared: bool = True) -> Container:
        if path not in self._open:
            container = _open(path)
            if not shared:
                if self._passing in self._open:
                    self._open.pop(self._passing).close()
                self._passing = path
            self._open[path] = container
        elif shared and path == self._passing:
            self._passing = None
        return self._open[path]

    def neighbours(self, path: Path) -> Container | None:
        """The one-tensor files in the folder of a file."""
        from opcli.storage.folder import OneTensorFiles

        with suppress(InputError):
            return self.kept(f"{path.parent}/", lambda folder: OneTensorFiles(Path(folder)))
        return None

    def kept(self, place: str, open_place: Callable[[str], Container]) -> Container:
        """A container that is no local file, such as a URL."""
        if place not in self._open:
            self._open[place] = open_place(place)
        return self._open[place]

    def admit(self, versions: Iterable[Version]) -> None:
        """A file that was closed and opened again, or that a link leads to, must be the one that was read before."""
        for version in versions:
            if self.seen.setdefault(os.path.abspath(version.path), version.state) != version.state:
                raise version.changed()

    @contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """A file that is being rewritten looks damaged, so that is ruled out before damage is named."""
        try:
            yield
        except InputError:
            for container in self._open.values():
                if container.version and container.version.fd is not None:
                    container.version.check()
            raise

    def container(self, location: Location, shared: bool = True) -> Container:
        file = self.file(location.path, shared)
        if not location.inside.strip("/"):
            return file
        found = file.locate(location.inside)
        return found[0].only(found[1]) if found and not found[0].is_group(found[1]) else file.group(location.inside)

    def expand(self, text: str) -> tuple[list[Location], bool]:
        """The groups that `FILE:/step_*` matches, in order, and whether it is a pattern at all."""
        location = self.parse(text)
        if not is_pattern(location.inside):
            return [location], False
        root = self.file(location.path, shared=False)
        if root.locate(location.inside):  # a name, however odd
            return [location], False
        found = [("", root)]
        for step in filter(None, location.inside.split("/")):
            found = [
                (f"{inside}/{name}", group.group(name))
                for inside, group in found
                for name in in_order(group)
                if (name == step or fnmatch.fnmatchcase(name, step)) and group.is_group(name)
            ]
        if not found:
            raise InputError(f"{location.path} has no group that matches {location.inside}")
        self.admit(filter(None, [root.version]))
        return [Location(location.path, inside) for inside, _ in found], True


def in_order(container: Container) -> list[str]:
    """Its members in the order of their creation, if it records that, and else in natural order."""
    return container.names() if container.is_ordered() else sorted(container.names(), key=natural)
