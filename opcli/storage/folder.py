"""A folder as one input: its one-tensor files, and the tensors of its safetensors model, sharded or not."""

import os
from pathlib import Path
from typing import Any

from opcli.errors import InputError, NotNumbers
from opcli.host.forks import cached_property
from opcli.storage import files
from opcli.storage.raw import LocalBytes
from opcli.storage.safetensors import read_json
from opcli.storage.source import Container, Source, reading
from opcli.storage.versions import Version, opened


def _holds_one_tensor(path: Path) -> bool:
    """A file that cannot be told may be one too. It is listed, so that it is refused if it is wanted."""
    try:
        data = LocalBytes(opened(path))
        return path.suffix == ".npy" or data.size < 12 or files.format_of(data, "").one_tensor
    except InputError:
        return False
    except OSError:
        return True


class Folder(Container):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path, self._shards, self._indexes = path, dict[Path, Container](), set[Version]()

    @cached_property
    def _places(self) -> dict[str, list[Path]]:
        """The files that hold each name."""
        with reading(self.label):
            paths = [self._path / name for name in sorted(os.listdir(self._path)) if not name.startswith(".")]
        places: dict[str, list[Path]] = {}
        for path in (path for path in paths if path.name.endswith(".safetensors.index.json")):
            with reading(str(path)):
                version, index = read_json(path) or (Version(path), {})
                self._indexes.add(version)
                for name, shard in index["weight_map"].items():
                    places.setdefault(name, []).append(self._path / os.path.basename(shard))
        indexed = {shard for shards in places.values() for shard in shards}
        for path in (path for path in paths if path not in indexed and (path.is_file() or not path.exists())):
            if path.suffix == ".safetensors":
                names = [] if indexed else self._shard(path).names()
            else:
                names = [path.name.removesuffix(".npy")] if _holds_one_tensor(path) else []
            for name in names:
                places.setdefault(name, []).append(path)
        return places

    def _shard(self, path: Path) -> Container:
        if path not in self._shards:
            self._shards[path] = files.open_file(path)
        return self._shards[path]

    def names(self) -> list[str]:
        return list(self._places)

    def config(self) -> tuple[Version, dict[str, Any]] | None:
        return read_json(self._path / "config.json")

    def _open(self, name: str) -> Source:
        path, *others = self._places[name]
        if others:
            raise InputError(f"{path} and {others[0]} both hold {name}. Name one of the files")
        if path.suffix != ".safetensors":
            if not (container := files.open_file(path)).single:
                raise NotNumbers(f"{path} holds several variables. Name one, as {path}:0")
            return container.tensor(container.names()[0])
        if not path.exists():
            raise InputError(f"{path} is missing, and the model's index says that it holds {name}")
        if name not in self._shard(path).names():
            raise InputError(f"{path} does not hold {name}, though the model's index says so")
        source = self._shard(path).tensor(name)
        source.files |= self._indexes
        return source
