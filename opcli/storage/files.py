"""Opens a file by what it holds, whatever its name, and finds the group that `FILE:/group` means."""

import fnmatch
import importlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from opcli.errors import InputError, UnknownFormat
from opcli.storage import paddle
from opcli.storage.raw import Bytes, LocalBytes
from opcli.storage.source import Container, reading
from opcli.storage.versions import Version, opened

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Format(NamedTuple):
    name: str
    module: str
    """In this package. Its `open_file(data, label)` gives a `Container`."""
    suffixes: tuple[str, ...]
    matches: Callable[[bytes, Bytes], object]
    """Given the first 32 bytes, and the file."""
    one_tensor: bool = False
    remote: bool = False
    """Rows of it can be fetched alone."""


def _is_hdf5(head: bytes, data: Bytes) -> bool:
    """The signature stands at 0, or after a user block of 512, 1024, ... bytes."""
    starts = (1 << power for power in range(9, max(data.size - 8, 0).bit_length()))
    return head.startswith(HDF5_SIGNATURE) or any(data.view(start, 8).tobytes() == HDF5_SIGNATURE for start in starts)


FORMATS = (
    Format("NPZ", "npz", (".npz",), lambda head, _: head.startswith((b"PK\x03\x04", b"PK\x05\x06"))),
    Format(".npy", "npy", (".npy",), lambda head, _: head.startswith(b"\x93NUMPY"), one_tensor=True, remote=True),
    Format("Parquet", "arrow", (".parquet", ".pq"), lambda head, _: head.startswith(b"PAR1")),
    Format(
        "Arrow",
        "arrow",
        (".arrow", ".arrows", ".feather", ".ipc"),
        lambda head, _: re.match(rb"ARROW1|\xff{4}.{3}\0", head, re.S),
    ),
    Format("HDF5", "hdf5", (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".nc", ".nc4"), _is_hdf5, remote=True),
    Format(
        "safetensors",
        "safetensors",
        (".safetensors",),
        lambda head, _: re.match(rb'\0{4}\{\s*["}]', head[4:]) and any(head[:4]),
        remote=True,
    ),
    Format("a Paddle variable", "paddle", (), paddle.looks_like, one_tensor=True, remote=True),
)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
FOREIGN = {
    b"MATLAB 5": "a MATLAB file older than v7.3. Save it with save(..., '-v7.3')",
    b"CDF": "a classic netCDF file. Convert it with `nccopy -k nc4`",
    b"\x80": "a pickle, and no input is unpickled. If you trust it, convert it where it was made; for Paddle:\n"
    '  np.savez("model.npz", **paddle.load("model.pdparams", return_numpy=True))',
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class Location(NamedTuple):
    path: Path
    inside: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.inside}" if self.inside else str(self.path)


def is_url(place: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", place) is not None


def stem(path: Path) -> str:
    """Without the extension of a format. What follows the dot in `fc_0.tmp_0` is part of the name."""
    path = Path(os.path.abspath(path))
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def natural(name: str) -> list[str | int]:
    """A sort key under which step_9 comes before step_10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def format_of(data: Bytes, label: str) -> Format:
    head = data.view(0, min(data.size, 32)).tobytes()
    if found := next((each for each in FORMATS if each.matches(head, data)), None):
        return found
    formats = (
        f"damaged, or in another format than {', '.join(each.name for each in FORMATS[:-1])} or {FORMATS[-1].name}"
    )
    kind = next((kind for magic, kind in FOREIGN.items() if head.startswith(magic)), formats)
    raise UnknownFormat(f"{label} is {kind if head else 'empty: it was cut short at 0 bytes'}")


def open_as(found: Format, data: Bytes, label: str) -> Container:
    return importlib.import_module(f"opcli.storage.{found.module}").open_file(data, label)


def open_file(path: Path) -> Container:
    label = str(path)
    if os.path.isdir(path):
        from opcli.storage.folder import Folder

        return Folder(path)
    if not os.path.isfile(path):
        raise InputError(
            f"{label} is not a regular file" if os.path.exists(path) else f"{label}: there is no such file"
        )
    with reading(label):
        data = LocalBytes(opened(path))
        return open_as(format_of(data, label), data, label)


class Files:
    """Open files, each opened once. One that is not `shared` stays open only until the next such one."""

    def __init__(self, folder: str = "") -> None:
        """Relative paths start from `folder`."""
        self._folder, self._open = folder, dict[Path | str, Container]()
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
        return Location(Path(self._folder, text))

    def file(self, path: Path, shared: bool = True) -> Container:
        if path not in self._open:
            container = open_file(path)
            if not shared:
                if self._passing in self._open:
                    self._open.pop(self._passing).close()
                self._passing = path
            self._open[path] = container
        elif shared and path == self._passing:
            self._passing = None
        return self._open[path]

    def neighbours(self, path: Path) -> Container | None:
        """The folder of a file, as a container."""
        with suppress(InputError):
            return self.file(path.parent)
        return None

    def remote(self, url: str, open_url: Callable[[str], Container]) -> Container:
        if url not in self._open:
            self._open[url] = open_url(url)
        return self._open[url]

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
        if not any(character in location.inside for character in "*?["):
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
