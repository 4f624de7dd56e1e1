"""An output file: whether it may be written, whether it fits, and its writer."""

import importlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from opcli.errors import Damaged, InputError
from opcli.host.memory import format_size
from opcli.storage import formats
from opcli.storage.atomic import atomic
from opcli.storage.container import Container
from opcli.storage.formats import open_file
from opcli.storage.sink import TOTALS, Contents, Layout, Sink
from opcli.storage.source import reading
from opcli.version import FORMAT, VERSION

SUFFIXES = sorted(formats.WRITERS)
TABLE = ".parquet"
CARRIED = "opcli_carried"
"""A table's other columns than its results, as a JSON list."""
WHOLE_NUMBERS = "opcli_format", *TOTALS
RECORD = (
    "opcli_format",
    "opcli_version",
    "opcli_tensors",
    CARRIED,
    "opcli_stamp",
    "opcli_case",
    "opcli_extension",
    "operator",
    "compat",
    *TOTALS,
)
"""The attributes that say what a file is, besides those of the operator."""


def make_record(operator: str, compat: bool, attrs: Mapping[str, Any], tensors: Iterable[str]) -> dict[str, Any]:
    """The attributes that a result and an exported case have in common."""
    used = {name: value for name, value in attrs.items() if value is not None}
    return {
        "opcli_format": FORMAT,
        "opcli_version": VERSION,
        "opcli_tensors": ",".join(tensors),
        "operator": operator,
        "compat": "paddle" if compat else "none",
        **{name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in used.items()},
    }


def record_of(container: Container) -> dict[str, Any]:
    """What opcli noted in a file that it wrote. It is empty for any other file."""
    if "opcli_format" in (attributes := container.attributes()):
        record = {name: container.attribute(name) for name in RECORD if name in attributes}
        # Some formats hold only text.
        return record | {name: int(record[name]) for name in WHOLE_NUMBERS if str(record.get(name)).isdecimal()}
    if "opcli_format" in container:
        return {name: container.value(name) for name in RECORD if name in container}
    return {}


def _earlier_output(path: Path) -> dict[str, Any]:
    """The record of a file that holds what opcli wrote and no further tensor. Any other is refused, with the reason."""
    with closing(open_file(path)) as container:
        if not (record := record_of(container)):
            raise InputError(f"{path} is not an earlier opcli output")
        written = str(record.get("opcli_tensors", "")).split(",")
        with reading(str(path)):
            written += json.loads(record.get(CARRIED, "[]"))
        for name in container.names() if "opcli_tensors" in record else ():
            # NPZ keeps attributes as members.
            if name not in written and ("opcli_format" in container.attributes() or not _is_value(container, name)):
                raise InputError(f"{path} holds more than an earlier opcli output: {name} was added")
        return record


def _is_value(container: Container, name: str) -> bool:
    try:
        container.value(name)
    except Damaged:
        raise
    except InputError:
        return False
    return True


def read_record(path: Path) -> dict[str, Any]:
    """The record of an earlier output. It is empty for any other file."""
    try:
        return _earlier_output(path)
    except InputError:
        return {}


def check_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: the output's extension chooses its format, and must be one of {', '.join(SUFFIXES)}")


def state(path: Path) -> tuple[int, ...] | None:
    """Changes when a file appears, is replaced or is written to."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def check_target(path: Path, read: Iterable[Path], force: bool, case: bool = False) -> None:
    """Refuse to replace what must be kept. An exported `case` and a result do not replace each other."""
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise InputError(f"{path} cannot be written: there is no folder {path.parent}")
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise InputError(f"{path} is a folder or a device, not a file that can be replaced")
    if any(os.path.exists(other) and os.path.samefile(path, other) for other in read):
        raise InputError(f"{path} is read by this run, so it is never replaced. Choose another --output")
    try:
        if not force and ("opcli_case" in _earlier_output(path)) != case:
            raise InputError(f"{path} is {'a result, not a case' if case else 'an exported case, not a result'}")
    except InputError as error:
        raise InputError(
            f"{error}. It is not replaced without --force. Give that, or choose another --output"
        ) from error


def check_report(path: Path) -> None:
    """A report or a chart may replace an earlier one, but never a file of tensors."""
    check_target(path, (), force=True)
    try:
        open_file(path).close()
    except InputError:
        if path.suffix.lower() not in formats.SUFFIXES:
            return
    raise InputError(f"{path} is a name for tensors, and a report does not replace them. Choose another name")


def check_room(path: Path, layouts: Mapping[str, Layout], copies: int = 1) -> None:
    largest = max(layouts, key=lambda name: layouts[name].nbytes)
    needed = copies * sum(layout.nbytes for layout in layouts.values())
    if needed > (free := shutil.disk_usage(os.path.dirname(os.path.realpath(path))).free):
        raise InputError(
            f"{path} needs {format_size(needed)}, and its disk has {format_size(free)} free: "
            f"{largest} has the shape {list(layouts[largest].shape)}"
        )


def is_table(path: Path) -> bool:
    return path.suffix.lower() == TABLE


@contextmanager
def writing(path: Path, contents: Contents, check: Callable[[], None] = lambda: None) -> Iterator[Sink]:
    """`check` is the last step before the file takes its name."""
    check_room(path, contents.layouts, copies=2 if is_table(path) else 1)  # a table is staged first
    writer = importlib.import_module(f"opcli.storage.{formats.WRITERS[path.suffix.lower()]}")
    with atomic(path) as file:
        with writer.writing(contents, file) as sink:
            yield sink
        check()
