"""Writes Parquet. The results go to a staging file in any order, and from there into the table, group by group."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from opcli.host import Array, is_bfloat16, native, widened
from opcli.storage.arrow_types import pa
from opcli.storage.atomic import Unfinished, unfinished
from opcli.storage.container import Values
from opcli.storage.frame import Frame, Place
from opcli.storage.offsets import Sequences
from opcli.storage.sink import Contents, RawSink, read_at

GROUP = 16 << 20  # bytes of results in a row group
CARRIED_BYTES = 512  # a guess at the size of a value that is carried along


class Group(NamedTuple):
    """Consecutive rows of the table."""

    items: range
    offsets: Array | None = None
    """If they are sequences, their offsets among the job's rows."""

    @property
    def rows(self) -> range:
        return self.items if self.offsets is None else range(self.offsets[0], self.offsets[-1])


def _as_arrow(values: Any) -> Any:
    """An axis of 1 is dropped, and any other becomes a list."""
    if not isinstance(values, np.ndarray):
        return values if isinstance(values, pa.Array) else pa.array(values)
    if values.dtype.kind in "UO":
        array = pa.array(values.reshape(-1).tolist(), pa.large_string())
    else:
        values = widened(values) if is_bfloat16(values.dtype) else values
        array = pa.array(np.ascontiguousarray(values, native(values.dtype)).reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        if values.shape[axis] > 1:
            array = pa.FixedSizeListArray.from_arrays(array, values.shape[axis])
        elif values.shape[axis] == 0:  # Parquet has no list of a fixed size of 0
            array = pa.LargeListArray.from_arrays(np.zeros(math.prod(values.shape[:axis]) + 1, np.int64), array)
    return array


class Rising:
    """Reads ranges of values that never go back."""

    def __init__(self, values: Values) -> None:
        self._batches = map(_as_arrow, values.batches())
        self._held = [next(self._batches)]
        self._start = 0
        self._stop = len(self._held[0])

    def read(self, rows: range) -> Any:
        while self._stop < rows.stop:
            self._held.append(next(self._batches))
            self._stop += len(self._held[-1])
        held = pa.concat_arrays(self._held) if len(self._held) > 1 else self._held[0]
        self._held = [held.slice(rows.start - self._start)]
        self._start = rows.start
        return self._held[0].slice(0, len(rows))

    def finish(self) -> None:
        """A checksum is verified at the end."""
        for _ in self._batches:
            pass


class Owners:
    """Finds the sequences that hold rising items."""

    def __init__(self, level: Sequences) -> None:
        self._last = level.sequences - 1
        self._windows = level.windows()
        self._first, self._offsets = next(self._windows)

    def of(self, items: Array) -> Array:
        owners = np.full(len(items), self._last)  # for an empty sequence at the very end
        done = 0
        while True:
            reached = int(items.searchsorted(self._offsets[-1]))
            owners[done:reached] = self._first + self._offsets.searchsorted(items[done:reached], "right") - 1
            done = reached
            if done == len(items) or (window := next(self._windows, None)) is None:
                return owners
            self._first, self._offsets = window


def _listed(array: Any, place: Place, group: Group) -> Any:
    if group.offsets is None or not place.is_by_row:
        return array
    return pa.LargeListArray.from_arrays(group.offsets - group.offsets[0], array)


class CarriedColumn:
    def __init__(self, place: Place, values: Values | None) -> None:
        self._place = place
        self.values = values and Rising(values)
        self._levels = [Owners(level) for level in place.groups]

    def read(self, group: Group) -> Any:
        if self.values and not self._levels:
            return _listed(self.values.read(group.rows if self._place.is_by_row else group.items), self._place, group)
        numbers = np.arange(group.items.start, group.items.stop)
        if self._place.is_by_row and group.offsets is not None:
            numbers = group.offsets[:-1]
        for level in self._levels:
            numbers = level.of(numbers)
        if not self.values:
            return pa.array(numbers)
        wanted = range(numbers[0], numbers[-1] + 1) if len(numbers) else range(0)
        return self.values.read(wanted).take(numbers - wanted.start)


def _groups(frame: Frame, each_row: int, each_sequence: int) -> Iterator[Group]:
    """There is one at least, and a sequence is never cut. The sizes are in bytes."""
    if frame.sequences is None:
        step = max(GROUP // max(each_row + each_sequence, 1), 1)
        yield from (Group(range(at, min(at + step, frame.rows))) for at in range(0, max(frame.rows, 1), step))
        return
    for first, offsets in frame.sequences.windows():
        costs = offsets * each_row + np.arange(len(offsets)) * each_sequence
        ends = (np.flatnonzero(np.diff(costs[:-1] // GROUP)) + 1).tolist()
        for start, stop in zip([0, *ends], [*ends, len(offsets) - 1], strict=True):
            yield Group(range(first + start, first + stop), offsets[start : stop + 1])


def _result(sink: RawSink, name: str, place: Place, group: Group) -> Any:
    layout = sink.layouts[name]
    span = group.rows if place.is_by_row else group.items
    shape = len(span), *layout.shape[layout.axes :]
    values = read_at(sink.file.fd, sink.offsets[name] + span.start * layout.row_bytes, shape, layout.dtype)
    return _listed(_as_arrow(values), place, group)


def _tables(sink: RawSink, frame: Frame) -> Iterator[Any]:
    carried = {name: CarriedColumn(*each) for name, each in frame.carried.items()}
    sizes = [(place, sink.layouts[name].row_bytes) for name, place in frame.results.items()]
    sizes += [
        (place, 8 if place.is_by_row and not place.groups else CARRIED_BYTES) for place, _ in frame.carried.values()
    ]
    each_row = sum(size for place, size in sizes if place.is_by_row and not place.groups)
    for group in _groups(frame, each_row, sum(size for _, size in sizes) - each_row):
        columns = {name: column.read(group) for name, column in carried.items()}
        yield pa.table(columns | {name: _result(sink, name, place, group) for name, place in frame.results.items()})
    for column in carried.values():
        if column.values:
            column.values.finish()


def _write(tables: Iterator[Any], metadata: dict[str, str], carried: Sequence[str], file: Unfinished) -> None:
    from pyarrow import parquet

    first = next(tables)
    schema = first.schema.with_metadata(metadata)
    with (
        os.fdopen(file.fd, "wb", closefd=False) as stream,
        parquet.ParquetWriter(stream, schema, use_dictionary=list(carried), write_page_checksum=True) as writer,
    ):
        writer.write_table(first)
        del first
        for table in tables:
            writer.write_table(table)


@contextmanager
def writing(contents: Contents, file: Unfinished) -> Iterator[RawSink]:
    layouts, attributes, frame = contents
    assert frame
    *starts, end = accumulate((layout.nbytes for layout in layouts.values()), initial=0)
    with unfinished(file.path.parent) as staging:
        os.ftruncate(staging.fd, end)
        yield (sink := RawSink(layouts, staging, dict(zip(layouts, starts, strict=True))))
        metadata = {name: str(value) for name, value in {**attributes, **sink.totals}.items()}
        _write(_tables(sink, frame), metadata, list(frame.carried), file)
