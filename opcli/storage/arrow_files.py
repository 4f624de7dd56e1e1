"""One file of Parquet or Arrow IPC: its schema, its attributes, and a column of it in batches."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import threads
from opcli.storage.arrow_types import Flat, flatten, pa
from opcli.storage.source import reading
from opcli.storage.versions import Version

BATCH = 8 << 20  # bytes
SMALL_GROUP = 32 << 20  # bytes; such row groups are decoded side by side
SIDE_BY_SIDE = 4
CARRIED = 1024  # rows, which may be whole documents
OWN_METADATA = "pandas", "PANDAS_ATTRS", "ARROW:schema", "huggingface"


@contextmanager
def _reading(label: str) -> Iterator[None]:
    with reading(label):
        try:
            yield
        except pa.ArrowMemoryError as error:
            raise InputError(f"{label} is damaged, or has a batch that does not fit memory: {error}") from error


def _attributes(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """A data frame's `attrs` count too. pandas and pyarrow each have a place for them."""
    text = {key.decode(errors="replace"): value.decode(errors="replace") for key, value in metadata.items()}
    attrs = json.loads(text.get("pandas", "{}")).get("attributes", {}) | json.loads(text.get("PANDAS_ATTRS", "{}"))
    own = {key: value for key, value in text.items() if key not in OWN_METADATA}
    return {key: value for key, value in attrs.items() if value is not None} | own


def _opened(version: Version) -> Any:
    """That version of a file, with a position of its own."""
    through_descriptor = version.fd is not None and os.path.isdir("/proc/self/fd")
    path = f"/proc/self/fd/{version.fd}" if through_descriptor else os.fspath(version.path)
    file = pa.OSFile(path)
    version.require(os.stat(path))
    return file


class TableFile:
    def __init__(self, version: Version, label: str) -> None:
        self.version = version
        self.label = label

    def _describe(self, schema: Any, metadata: dict[bytes, bytes] | None = None) -> None:
        self.schema = schema
        self.names: list[str] = schema.names
        self.attributes = _attributes((metadata or {}) | (schema.metadata or {}))

    def type_of(self, name: str) -> Any:
        if self.schema.get_field_index(name) < 0:
            raise InputError(f"{self.label} has several columns that are all named {name}")
        return self.schema.field(name).type

    def column(self, name: str, itemsize: int) -> Iterator[Flat]:
        with _reading(f"{self.label}: {name}"):
            yield from self._column(name, itemsize)

    def _column(self, name: str, itemsize: int) -> Iterator[Flat]:
        raise NotImplementedError

    def arrays(self, name: str) -> Iterator[Any]:
        """A column of any type, as Arrow's own arrays."""
        with _reading(f"{self.label}: {name}"):
            yield from self._arrays(name)

    def _arrays(self, name: str) -> Iterator[Any]:
        raise NotImplementedError

    def count_rows(self, name: str) -> int:
        return sum(map(len, self.arrays(name)))


class Ipc(TableFile):
    def __init__(self, version: Version, label: str) -> None:
        super().__init__(version, label)
        self._is_stream = _opened(self.version).read(6) != b"ARROW1"
        self._describe(self._reader().schema)

    def _reader(self, *columns: int) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=list(columns))
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(_opened(self.version), options=options)

    def _arrays(self, name: str) -> Iterator[Any]:
        reader = self._reader(self.schema.get_field_index(name))
        for batch in reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # nothing else checks that its offsets lie inside its values
            yield batch.column(0)

    def _column(self, name: str, itemsize: int) -> Iterator[Flat]:
        first = 0
        for array in self._arrays(name):
            yield flatten(array, f"{self.label}: {name}", first)
            first += len(array)


def _leaves(kind: Any) -> int:
    """The columns of Parquet that hold one of Arrow."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(at).type) for at in range(kind.num_fields)) or 1


class Parquet(TableFile):
    def __init__(self, version: Version, label: str) -> None:
        super().__init__(version, label)
        self._footer = None
        reader = self._reader()
        self._footer = footer = reader.metadata
        self._describe(reader.schema_arrow, footer.metadata)
        self._rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        self._firsts = np.cumsum([0, *self._rows]).tolist()
        self._entries: dict[str, list[int]] = {}
        if sum(self._rows) != footer.num_rows or min(self._rows, default=0) < 0:
            raise ValueError(f"its footer gives {footer.num_rows:,} rows, and its row groups {sum(self._rows):,}")

    def _reader(self) -> Any:
        from pyarrow import parquet

        return parquet.ParquetFile(
            _opened(self.version),
            metadata=self._footer,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def entries(self, name: str) -> list[int]:
        """For each row group, the column's values and empty lists, as the footer counts them."""
        if name not in self._entries:
            reader = self._reader()
            leaf = sum(_leaves(self.schema.field(at).type) for at in range(self.schema.get_field_index(name)))
            counts = [0] * len(self._rows)
            for group in np.flatnonzero(self._rows).tolist():
                # `column` aborts the process if that part of the footer is damaged. A read raises an error instead.
                next(reader.iter_batches(1, [group], [name], use_threads=False), None)
                counts[group] = reader.metadata.row_group(group).column(leaf).num_values
            self._entries[name] = counts
        return self._entries[name]

    def count_rows(self, name: str) -> int:
        return sum(self._rows)

    def _arrays(self, name: str) -> Iterator[Any]:
        for batch in self._reader().iter_batches(CARRIED, columns=[name], use_threads=False):
            yield batch.column(name)

    def _group(self, name: str, itemsize: int, group: int) -> Iterator[Flat]:
        expected = self._rows[group], self.entries(name)[group]
        step = max(self._rows[group] * BATCH // max(expected[1] * itemsize, BATCH), 1)
        rows = entries = 0
        for batch in self._reader().iter_batches(step, [group], [name], use_threads=False):
            flat = flatten(batch.column(name), f"{self.label}: {name}", self._firsts[group] + rows)
            rows += len(batch)
            entries += len(flat.values) + sum(len(each) - int(np.count_nonzero(each)) for each in flat.lengths)
            yield flat
        if (rows, entries) != expected:
            raise ValueError(
                f"row group {group} decodes to {rows:,} rows of {entries:,} entries, "
                f"and the footer says {expected[0]:,} of {expected[1]:,}"
            )

    def _column(self, name: str, itemsize: int) -> Iterator[Flat]:
        groups = [partial(self._group, name, itemsize, group) for group in range(len(self._rows))]
        are_small = max(self.entries(name), default=0) * itemsize <= SMALL_GROUP
        ahead = min(threads.usable_cores(), SIDE_BY_SIDE, len(groups)) if are_small else 0
        if ahead < 2:
            yield from (flat for decode in groups for flat in decode())
            return
        tasks = [threads.Task(partial(list, decode())) for decode in groups]
        try:
            for task in tasks[:ahead]:
                task.start()
            for group, task in enumerate(tasks):
                flats = task.result()
                for later in tasks[group + ahead : group + ahead + 1]:
                    later.start()
                yield from flats
        finally:
            for task in tasks:
                task.settle()


def open_table_file(version: Version, label: str) -> TableFile:
    with _reading(label):
        is_parquet = _opened(version).read(4) == b"PAR1"
        return (Parquet if is_parquet else Ipc)(version, label)
