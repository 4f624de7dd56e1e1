"""A table in files of Parquet or Arrow IPC, through pyarrow. A column is a tensor, and its lists are axes or a LoD.

Neither format says how long a column's lists are, so a column that is used is decoded once when it is opened. Its
offsets go to scratch files. So do its values, if decoding them again would be costly and there is room.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType, Shape
from opcli.storage.arrow_files import Parquet, TableFile, open_table_file
from opcli.storage.arrow_types import Flat, Nesting, nesting, pa
from opcli.storage.container import Container, Values
from opcli.storage.raw import LocalBytes, Raw
from opcli.storage.scratch import Scratch
from opcli.storage.source import WINDOW, Access, Linear, Source, View, reading
from opcli.storage.versions import Version

MOST_UNPACKED = 4 << 30  # bytes; the temporary folder may lie in memory


class Redecoded(Linear):
    """Values that are decoded again as they are read."""

    gap = WINDOW
    is_direct = False

    def __init__(self, label: str, count: int, dtype: DType, batches: Callable[[], Iterator[Flat]]) -> None:
        super().__init__(label, [count], dtype)
        self._batches = batches
        self._rewind()

    def _rewind(self) -> None:
        self._rest = self._batches()
        self._kept: Array = np.empty(0, self.dtype)
        self._first = 0
        """The entry at which the kept batch begins."""

    def entries(self, first: int, count: int, access: Access) -> Array:
        if first < self._first:
            self._rewind()
        values = np.empty(count, self.dtype)
        filled = 0
        with reading(self.label):
            while filled < count:
                part = self._kept[first + filled - self._first :][: count - filled]
                values[filled : filled + len(part)] = part
                filled += len(part)
                if filled < count:
                    self._first += len(self._kept)
                    self._kept = next(self._rest).values
        return values


class Column(View, Linear):
    inner: Linear

    def __init__(self, values: Linear, shape: Shape, lod: list[Source], ragged: "Column | None" = None) -> None:
        super().__init__(values, shape, values.dtype)
        self.lod = lod
        self.storage = "column"
        self._ragged = ragged

    def entries(self, first: int, count: int, access: Access) -> Array:
        return self.inner.entries(first, count, access)

    def ragged(self) -> Source:
        if self._ragged:
            self._ragged.files = self.files
        return self._ragged or self


class _ListOffsets:
    """The offsets of one depth of lists, as they come."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.count = self.total = 0
        self.lengths: set[int] = set()
        """Enough of them to tell whether they are all equal."""
        self._scratch = Scratch(label)
        self._scratch.append(bytes(8))

    def add(self, lengths: Array) -> None:
        if len(lengths):
            offsets = lengths.cumsum(dtype=np.int64) + self.total
            self._scratch.append(offsets)
            self.count += len(lengths)
            self.total = int(offsets[-1])
            if len(self.lengths) < 2:
                self.lengths |= {int(lengths.min()), int(lengths.max())}

    def source(self) -> Source:
        return Raw(self.label, [self.count + 1], np.dtype(np.int64), self._scratch, 0)


def _batches(files: Sequence[TableFile], name: str, dtype: DType) -> Iterator[Flat]:
    for file in files:
        for lengths, values in file.column(name, dtype.itemsize):
            yield Flat(lengths, values.astype(dtype, copy=False))


def _common_nesting(files: Sequence[TableFile], name: str) -> Nesting:
    """Shards may differ in their type of number, but not in their lists."""
    kinds = {file.type_of(name): file for file in files}
    found = [nesting(kind, f"{file.label}: {name}") for kind, file in kinds.items()]
    first_kind, first = next(iter(kinds.items()))
    for (kind, file), each in zip(kinds.items(), found, strict=True):
        if each.sizes != found[0].sizes:
            raise InputError(f"{name} is {first_kind} in {first.label}, and {kind} in {file.label}. Save both alike")
    typed = [each.dtype for kind, each in zip(kinds, found, strict=True) if not _is_untyped(kind)]
    return Nesting(found[0].sizes, np.result_type(*typed or [found[0].dtype]))


def _is_untyped(kind: Any) -> bool:
    return _is_untyped(kind.value_type) if hasattr(kind, "value_type") else pa.types.is_null(kind)


def _scratch_for(files: Sequence[TableFile], name: str, dtype: DType, label: str) -> Scratch | None:
    """A scratch file for a copy of the values, if they are Parquet's and there is room."""
    parquets = [file for file in files if isinstance(file, Parquet)]
    if len(parquets) < len(files):
        return None
    needed = sum(sum(file.entries(name)) for file in parquets) * dtype.itemsize
    return Scratch(label) if needed < min(shutil.disk_usage(tempfile.gettempdir()).free // 4, MOST_UNPACKED) else None


def _open_column(files: Sequence[TableFile], name: str, label: str) -> Column:
    sizes, dtype = _common_nesting(files, name)
    depth = max((at + 1 for at, size in enumerate(sizes) if size is None), default=0)
    levels = [_ListOffsets(f"{label}'s lists") for _ in range(depth)]
    batches = partial(_batches, files, name, dtype)
    scratch = _scratch_for(files, name, dtype, label)
    rows = count = 0
    for lengths, values in batches():
        for level, each in zip(levels, lengths, strict=False):
            level.add(each)
        if scratch:
            scratch.append(values)
        rows += len(lengths[0] if lengths else values)
        count += len(values)
    stored = Raw(label, [count], dtype, scratch, 0) if scratch else Redecoded(label, count, dtype, batches)
    stored.files = {file.version for file in files}
    fixed = tuple(size or 0 for size in sizes[depth:])
    lod = [level.source() for level in levels]
    ragged = Column(stored, (levels[-1].total if levels else rows, *fixed), lod)
    if levels and len(levels[-1].lengths) == 1:
        return Column(stored, (levels[-1].count, *levels[-1].lengths, *fixed), lod[:-1], ragged)
    return ragged


class Table(Container):
    """The files' rows follow each other. Files with no column in common are separate tables."""

    def __init__(self, files: Sequence[TableFile], label: str, version: Version | None = None) -> None:
        super().__init__(label, version)
        self._files = files

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for file in self._files for name in file.names))

    def attributes(self) -> list[str]:
        return list(dict.fromkeys(name for file in self._files for name in file.attributes))

    def attribute(self, name: str) -> Any:
        first, *others = (file for file in self._files if name in file.attributes)
        for other in others:
            if other.attributes[name] != first.attributes[name]:
                raise InputError(f"{first.label} and {other.label} give different values for {name}")
        return first.attributes[name]

    def _holders(self, name: str) -> list[TableFile]:
        holders = [file for file in self._files if name in file.names]
        their_columns = {column for file in holders for column in file.names}
        for file in self._files:
            if name not in file.names and their_columns.intersection(file.names):
                raise InputError(f"{file.label} has no column {name}, though {holders[0].label} has")
        return holders

    def _open(self, name: str) -> Source:
        return _open_column(self._holders(name), name, self.label_of(name))

    def values(self, name: str) -> Values:
        files = self._holders(name)
        schemas = [pa.schema([(name, file.type_of(name))]) for file in files]
        try:
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException as error:
            raise InputError(f"the shards of {self.label_of(name)} disagree on its type: {error}") from error

        def batches() -> Iterator[Any]:
            yield pa.nulls(0, kind)
            for file in files:
                yield from (array.cast(kind) for array in file.arrays(name))
                file.version.check()

        return Values(sum(file.count_rows(name) for file in files), batches)


def open_file(data: LocalBytes, label: str) -> Table:
    assert data.version
    return Table([open_table_file(data.version, label)], label, data.version)


def open_shards(paths: Sequence[Path], label: str) -> Table:
    """There may be more of them than the process may have open, so each is opened only while it is read."""
    files = []
    for path in paths:
        with reading(str(path)):
            files.append(open_table_file(Version(path), str(path)))
    return Table(files, label)
