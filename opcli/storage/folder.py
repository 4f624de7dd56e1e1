"""A folder as one input: its one-tensor files, its model, sharded or not, and its table of Parquet or Arrow."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opcli.errors import InputError, NotNumbers, UnknownFormat
from opcli.host.forks import cached_property
from opcli.storage import listing
from opcli.storage.container import Container, Values
from opcli.storage.formats import is_named_like_tensors, open_file
from opcli.storage.source import Source, are_equal, reading
from opcli.storage.versions import Version

CHECKPOINT = re.compile(r"pytorch_model.*\.bin")
INDEX = re.compile(rf"(.*\.safetensors|{CHECKPOINT.pattern})\.index(\.\w+)?\.json")


class OneTensorFiles(Container):
    """The one-tensor files of a folder, each under its whole name less .npy."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._paths: dict[str, list[Path]] = {}
        for path in filter(listing.holds_one_tensor, listing.entries(folder)):
            self._paths.setdefault(path.name.removesuffix(".npy"), []).append(path)

    def names(self) -> list[str]:
        return list(self._paths)

    def _open(self, name: str) -> Source:
        path, *others = self._paths[name]
        if others:
            raise InputError(f"{path} and {others[0]} both hold {name}. Name one of the files")
        if not (container := open_file(path)).single:
            raise NotNumbers(f"{path} holds several variables. Name one, as {path}:0")
        return container.tensor(container.names()[0])


class ShardedModel(Container):
    """The tensors that an index lists. Only the shards in use are opened."""

    def __init__(self, index: Path) -> None:
        with reading(str(index)):
            version, content = listing.read_json(index) or (Version(index), {})
            self.shards = {
                name: index.with_name(os.path.basename(file)) for name, file in content["weight_map"].items()
            }
        super().__init__(str(index), version)
        self._opened: dict[Path, Container] = {}

    def names(self) -> list[str]:
        return list(self.shards)

    def _open(self, name: str) -> Source:
        path = self.shards[name]
        if not path.exists():
            raise InputError(f"{path} is missing, and the model's index says that it holds {name}")
        if path not in self._opened:
            self._opened[path] = open_file(path)
        if name not in self._opened[path]:
            raise InputError(f"{path} does not hold {name}, though the model's index says so")
        return self._opened[path].tensor(name)


def _models(folder: Path) -> list[Container]:
    """Each index, and each model's file that no index lists. Numbered shards that it leaves out are stale."""
    paths = [path for path in listing.entries(folder) if not path.is_dir()]
    indexes = [ShardedModel(path) for path in paths if INDEX.fullmatch(path.name)]
    indexed = {shard for index in indexes for shard in index.shards.values()}
    paths = [path for path in paths if path not in indexed and not (indexes and listing.NUMBERED.fullmatch(path.name))]
    models = [*indexes, *(open_file(path) for path in paths if path.suffix == ".safetensors")]
    for path in (path for path in paths if CHECKPOINT.fullmatch(path.name)):
        try:
            models.append(open_file(path))
        except UnknownFormat:  # such as the pointer to a copy that was not downloaded
            if not models:
                raise
    return models


def _are_equal(first: Container, second: Container, name: str) -> bool:
    """Whether both hold the same bytes under this name, as a model that was saved in two formats does."""
    try:
        ours, theirs = first.tensor(name), second.tensor(name)
    except InputError:
        return False
    return are_equal(ours, theirs)


class Folder(Container):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path

    @cached_property
    def _models(self) -> list[Container]:
        return _models(self._path)

    @cached_property
    def _table(self) -> Container | None:
        if not (shards := listing.table_shards(self._path)):
            return None
        from opcli.storage.arrow import open_shards

        return open_shards(shards, self.label)

    @cached_property
    def _holders(self) -> dict[str, list[Container]]:
        holders: dict[str, list[Container]] = {}
        for holder in filter(None, (OneTensorFiles(self._path), *self._models, self._table)):
            for name in holder.tensors():
                holders.setdefault(name, []).append(holder)
        return holders

    def names(self) -> list[str]:
        return list(self._holders)

    def attributes(self) -> list[str]:
        return self._table.attributes() if self._table else []

    def attribute(self, name: str) -> Any:
        assert self._table
        return self._table.attribute(name)

    @property
    def folder(self) -> Path:
        return self._path

    def _describe(self, holder: Container, name: str) -> str:
        if holder in self._models:
            return holder.label
        return f"the table in {self.label}" if holder is self._table else f"the file {name} in {self.label}"

    def _rivals(self, model: Container) -> list[Container]:
        """The other versions of a model, which have tensors of the same names. Plain files may hold anything."""
        return [
            other
            for other in self._models
            if other is not model
            and not all(each.label.endswith(".safetensors") for each in (model, other))
            and any(name in other for name in model.names())
        ]

    def _open(self, name: str) -> Source:
        holder, *others = self._holders[name]
        for other in others:
            if not (holder in self._models and other in self._models and _are_equal(holder, other, name)):
                raise InputError(
                    f"{self._describe(holder, name)} and {self._describe(other, name)} both supply {name}, and one "
                    "may be stale. Remove that one, or name the file that is meant"
                )
        for rival in self._rivals(holder) if holder in self._models else ():
            if name not in rival:
                raise InputError(
                    f"{holder.label} supplies {name}, and {rival.label} is another version of the model, without it. "
                    "Remove the stale one, or name the file that is meant"
                )
        return holder.tensor(name)

    def values(self, name: str) -> Values:
        is_a_column = self._table and self._holders[name] == [self._table]
        return self._holders[name][0].values(name) if is_a_column else super().values(name)

    def release(self) -> None:
        super().release()
        for holder in {holder for holders in vars(self).get("_holders", {}).values() for holder in holders}:
            holder.release()


def _open_any(path: Path) -> Container | None:
    """None if the file holds no tensors of its own, or is a one-tensor file."""
    if INDEX.fullmatch(path.name):
        for shard in ShardedModel(path).shards.values():
            if not shard.exists():
                raise InputError(f"{shard} is missing, and {path.name} lists it")
    elif not listing.holds_one_tensor(path) and (path.is_file() or is_named_like_tensors(path)):
        try:
            return open_file(path)
        except UnknownFormat as error:
            if error.may_hold_tensors or is_named_like_tensors(path):
                raise
    return None


def each_file(folder: Path) -> Iterator[Container | InputError]:
    """Everything with tensors in and below a folder, file by file; and the error for each that cannot be read."""
    visited = set()
    for path in listing.files_below(folder):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if path.parent not in visited:
            visited.add(path.parent)
            yield OneTensorFiles(path.parent)
        try:
            found = _open_any(path)
        except InputError as error:
            yield error
        else:
            yield from [found] if found else []
