"""HDF5 files and groups, MATLAB v7.3 among them."""

import errno
import posixpath
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from opcli.errors import InputError, NotNumbers
from opcli.storage import hdf5_links
from opcli.storage.hdf5_datasets import open_dataset
from opcli.storage.remote_file import RemoteFile
from opcli.storage.source import ArraySource, Container, Source, plain, reading, require_scalar

MATLAB_TYPES = {"single": "f4", "double": "f8", "logical": "u1"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def open_file(path: Path, label: str) -> "Group":
    with reading(label):
        try:
            return Group(h5py.File(path, "r", rdcc_nbytes=0), label, path)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EWOULDBLOCK) or "already open for write" in str(error):
                raise InputError(
                    f"{label} is still open for writing, and locked by the program that writes it. "
                    "Close it there. If that program has died, `h5clear -s` mends the file"
                ) from error
            raise


def open_remote(file: RemoteFile, label: str) -> "Group":
    return Group(h5py.File(file, "r", rdcc_nbytes=0), label, None, remote=file)


class Group(Container):
    def __init__(
        self, group: Any, label: str, path: Path | None, parent: "Group | None" = None, remote: RemoteFile | None = None
    ) -> None:
        super().__init__(label, path)
        self._group, self.parent, self._remote = group, parent, remote
        self._children: dict[str, Group] = {}

    @cached_property
    def _names(self) -> list[str]:
        with reading(self.label):
            # MATLAB keeps the contents of cells in groups such as #refs#.
            return [name for name in self._group if isinstance(name, str) and name not in ("#refs#", "#subsystem#")]

    def names(self) -> list[str]:
        return self._names

    def is_group(self, name: str) -> bool:
        with reading(self.label_of(name)):
            try:
                return isinstance(self._group[name], h5py.Group)
            except (KeyError, RuntimeError):  # a dangling link is refused only if it is wanted
                return False

    def identity(self) -> int:
        return hash(self._group)

    def group(self, name: str) -> "Group":
        found = self
        for step in filter(None, name.split("/")):
            if step not in found._children:
                if step not in found.names() or not found.is_group(step):
                    groups = ", ".join(other for other in found.names()[:20] if found.is_group(other)) or "none"
                    raise InputError(f"{found.label} has no group {step!r}. Its groups are: {groups}")
                label = f"{found.label}{'' if found.parent else ':'}/{step}"
                found._children[step] = Group(found._member(step), label, self.path, found, self._remote)
            found = found._children[step]
        return found

    def locate(self, name: str) -> tuple[Container, str] | None:
        start: Container = self
        while name.startswith("/") and start.parent:
            start = start.parent
        folder, member = posixpath.split(name.rstrip("/"))
        try:
            holder = start.group(folder)
        except InputError:
            return None
        return (holder, member) if member in holder.names() else None

    def attributes(self) -> list[str]:
        with reading(self.label):
            return [name for name in self._group.attrs if isinstance(name, str)]

    def attribute(self, name: str) -> Any:
        with reading(f"{self.label}: the attribute {name}"):
            return plain(self._group.attrs[name])

    def _member(self, name: str) -> Any:
        if self._remote and isinstance(self._group.get(name, getlink=True), h5py.ExternalLink):
            raise InputError(f"{self.label_of(name)} is a link to another file, which a remote shard may not hold")
        try:
            return self._group[name]
        except (KeyError, RuntimeError):
            hdf5_links.refuse_dangling(self._group, name, self.label_of(name))
            raise

    def _open(self, name: str) -> Source:
        dataset, label = self._member(name), self.label_of(name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise NotNumbers(
                f"{label} is a group, a named type or an empty dataspace, and a tensor is wanted", text=True
            )
        if h5py.check_string_dtype(dataset.dtype):
            raise NotNumbers(f"{label} holds text, not real numbers", text=True)
        matlab = plain(dataset.attrs.get("MATLAB_class"))
        if matlab and dataset.dtype.kind != "O" and matlab not in MATLAB_TYPES:
            raise NotNumbers(f"{label} is a MATLAB {matlab}, not a numeric array", text=matlab == "char")
        if matlab in MATLAB_TYPES and dataset.attrs.get("MATLAB_empty"):  # an empty array is stored as its shape
            shape = [int(size) for size in dataset[()].ravel()]
            return ArraySource(label, np.empty(0, MATLAB_TYPES[matlab]).reshape(shape))
        source = open_dataset(dataset, label, bool(matlab), self._remote)
        if self._remote is None:
            source.files |= hdf5_links.files_behind(dataset, label) | hdf5_links.files_along(self._group, name)
        for key in dataset.attrs:
            if isinstance(key, str) and key.lower() == "lod":
                source.lod = [ArraySource(f"{label}'s attribute {key}", np.asarray(dataset.attrs[key]))]
        return source

    def _value(self, name: str) -> Any:
        dataset = self._member(name)
        if plain(dataset.attrs.get("MATLAB_class")) == "char" and dataset.size < 1024:
            return dataset[()].astype("<u2").tobytes().decode("utf-16-le")
        require_scalar(self.label_of(name), dataset.shape)
        return dataset[()]

    def close(self) -> None:
        super().close()
        for child in self._children.values():
            child.close()
        self._children.clear()
        if self.parent is None:
            self._group.close()
