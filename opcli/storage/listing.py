"""The files of a folder, and what each is."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from opcli.errors import InputError
from opcli.storage.formats import FORMATS, Format, format_of
from opcli.storage.raw import LocalBytes
from opcli.storage.source import reading
from opcli.storage.spelling import natural
from opcli.storage.versions import Version, opened

NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(?:-\w+)?\.\w+")
"""A shard's series, its number, and the number of shards."""
TABLE_SUFFIXES = tuple(suffix for each in FORMATS if each.module == "arrow" for suffix in each.suffixes)
LEAST_VARIABLE = 12  # bytes that tell a Paddle variable


def entries(folder: Path) -> list[Path]:
    """A folder's files and folders in natural order, without the hidden ones."""
    with reading(str(folder)):
        return [folder / name for name in sorted(os.listdir(folder), key=natural) if not name.startswith(".")]


def files_below(folder: Path) -> list[Path]:
    """Every file below it, also behind a link, unless that leads back up."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}") from error

    found = []
    for top, below, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(top), *Path(top).parents)}
        below[:] = [name for name in below if Path(top, name).resolve() not in above]
        found += [Path(top, name) for name in names]
    return sorted(found, key=lambda path: natural(str(path)))


def _format(path: Path) -> Format | None:
    try:
        with reading(str(path)):
            return format_of(LocalBytes(opened(path)), "") if path.is_file() else None
    except InputError:
        return None


def holds_one_tensor(path: Path) -> bool:
    """A file that cannot be told may hold one too. It is listed, so that it is refused if it is wanted."""
    if path.exists() and not path.is_file():
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(LEAST_VARIABLE)
    except OSError:
        return path.suffix not in TABLE_SUFFIXES
    if len(head) < LEAST_VARIABLE and not any(head[:4]):  # Spark leaves an empty _SUCCESS
        return not (path.name.startswith("_") or path.suffix in TABLE_SUFFIXES)
    return path.suffix == ".npy" or bool((found := _format(path)) and found.one_tensor)


def _table_files(folder: Path) -> list[Path]:
    """Spark keeps its own files under names that begin with _, and a partition in a folder KEY=VALUE."""
    found = []
    for path in entries(folder):
        if path.name == "_delta_log":
            raise InputError(f"{folder} is a Delta table, whose files may hold deleted rows. Export it as Parquet")
        if path.name.startswith("_"):
            continue
        if path.is_dir():
            found += _table_files(path) if "=" in path.name else []
        elif path.suffix.lower() in TABLE_SUFFIXES or ((kind := _format(path)) and kind.module == "arrow"):
            found.append(path)
    return found


def _check_numbers(folder: Path, shards: list[Path]) -> None:
    series: dict[tuple[str, int], set[tuple[Path, int]]] = defaultdict(set)
    for path in shards:
        if found := NUMBERED.fullmatch(path.name):
            series[found[1], int(found[3])].add((path.parent, int(found[2])))
    if len(series) > 1:
        first, second, *_ = (f"{name}-*-of-{count:05}" for name, count in series)
        raise InputError(f"{folder} holds the shards of two tables, {first} and {second}. Give each its own folder")
    for (name, count), numbers in series.items():
        if len(numbers) < count:
            raise InputError(f"{folder} holds only {len(numbers)} of the {count} shards of {name}")


def read_json(path: Path) -> tuple[Version, Any] | None:
    """A model's config or an index, if the file is there."""
    if not path.is_file():
        return None
    with reading(str(path)):
        return Version(path), json.loads(path.read_bytes())


def table_shards(folder: Path) -> list[Path]:
    """Its files of Parquet or Arrow, in order. A saved dataset lists its own, as its cache files lie beside them."""
    shards = _table_files(folder)
    state = read_json(folder / "state.json") if any(path.suffix == ".arrow" for path in shards) else None
    if state and isinstance(state[1], dict) and "_data_files" in state[1]:
        with reading(str(state[0].path)):
            return [folder / os.path.basename(each["filename"]) for each in state[1]["_data_files"]]
    _check_numbers(folder, shards)
    return shards
