"""Opens a file by what it holds, whatever its name, and finds the group that `FILE:/group` means."""

import fnmatch
import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opcli.errors import InputError
from opcli.storage import npy, paddle
from opcli.storage.raw import LocalBytes
from opcli.storage.source import Container, reading

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
FOREIGN = {
    b"MATLAB 5": "a MATLAB file older than v7.3. Save it with save(..., '-v7.3')",
    b"\x80": "a pickle, and no input is unpickled. Save the tensors as NPZ, HDF5 or safetensors",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@dataclass(frozen=True)
class Location:
    path: Path
    inside: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.inside}" if self.inside else str(self.path)


def parse(text: str) -> Location:
    """Split `FILE:inside` after the longest path that exists."""
    for end in (len(text), *(at for at in reversed(range(len(text))) if text[at] == ":")):
        if os.path.exists(text[:end]):
            return Location(Path(text[:end]), text[end + 1 :])
    return Location(Path(text))


def natural(name: str) -> list[str | int]:
    """A sort key under which step_9 comes before step_10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def is_hdf5(file: io.RawIOBase) -> bool:
    """The signature stands at 0, or after a user block of 512, 1024, ... bytes."""
    for start in (0, *(1 << power for power in range(9, file.seek(0, os.SEEK_END).bit_length()))):
        file.seek(start)
        if file.read(8) == HDF5_SIGNATURE:
            return True
    return False


def _open_as_found(file: io.RawIOBase, head: bytes, path: Path) -> Container | None:
    label = str(path)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return npy.Npz(path, label)
    if head.startswith(b"\x93NUMPY"):
        return npy.open_npy(file, LocalBytes(path), label, path.stem)
    if is_hdf5(file):
        from opcli.storage import hdf5

        return hdf5.open_file(path, label)
    if re.match(rb'\0{4}\{\s*["}]', head[4:]) and any(head[:4]):
        from opcli.storage.safetensors import Safetensors

        return Safetensors(path, label)
    return paddle.open_variable(LocalBytes(path), label, path.stem) if paddle.looks_like(head) else None


def open_file(path: Path) -> Container:
    label = str(path)
    if not os.path.isfile(path):
        problem = "is a folder" if os.path.isdir(path) else "is not a regular file" if os.path.exists(path) else None
        raise InputError(f"{label} {problem}" if problem else f"{label}: there is no such file")
    with reading(label), path.open("rb", buffering=0) as file:
        if container := _open_as_found(file, head := file.read(32), path):
            container.path = path
            return container
    formats = "damaged, or in another format than HDF5, NPZ, .npy, safetensors or a Paddle variable"
    kind = next((kind for magic, kind in FOREIGN.items() if head.startswith(magic)), formats)
    raise InputError(f"{label} is {kind if head else 'empty: it was cut short at 0 bytes'}")


class Files:
    """Open files, each opened once. One that is not `shared` stays open only until the next such one."""

    def __init__(self) -> None:
        self._open: dict[Path | str, Container] = {}
        self._passing: Path | None = None

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for container in self._open.values():
            container.close()
        self._open.clear()

    def file(self, path: Path, shared: bool = True) -> Container:
        if path not in self._open:
            opened = open_file(path)
            if not shared:
                if self._passing in self._open:
                    self._open.pop(self._passing).close()
                self._passing = path
            self._open[path] = opened
        elif shared and path == self._passing:
            self._passing = None
        return self._open[path]

    def remote(self, url: str, open_url: Callable[[str], Container]) -> Container:
        if url not in self._open:
            self._open[url] = open_url(url)
        return self._open[url]

    def container(self, location: Location, shared: bool = True) -> Container:
        file = self.file(location.path, shared)
        return file.group(location.inside) if location.inside.strip("/") else file

    def expand(self, text: str) -> tuple[list[Location], bool]:
        """The groups that `FILE:/step_*` matches, in natural order, and whether it is a pattern at all."""
        location = parse(text)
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
                for name in sorted(group.names(), key=natural)
                if (name == step or fnmatch.fnmatchcase(name, step)) and group.is_group(name)
            ]
        if not found:
            raise InputError(f"{location.path} has no group that matches {location.inside}")
        return [Location(location.path, inside) for inside, _ in found], True
