"""Parquet and Arrow IPC, through pyarrow. A column is a tensor, and its lists are axes or a LoD.

Neither format says how long a column's lists are, so a column that is used is decoded once when it is opened. Its
offsets go to scratch files. So do its values, if decoding them again would be costly and there is room.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opcli.errors import InputError, NotNumbers
from opcli.host import Array, DType, Shape, threads
from opcli.storage.raw import LocalBytes, Raw
from opcli.storage.scratch import Scratch
from opcli.storage.source import WINDOW, Access, Container, Linear, Source, View, reading

try:
    import pyarrow as pa
except ImportError as error:
    raise InputError("Parquet and Arrow files need pyarrow: install opcli with the extra [arrow]") from error

BATCH = 8 << 20  # bytes
SMALL_GROUP = 32 << 20  # bytes; such row groups are decoded side by side
SIDE_BY_SIDE = 4
MOST_UNPACKED = 4 << 30  # bytes; the temporary folder may lie in memory
OWN_METADATA = "pandas", "ARROW:schema", "huggingface"


def _nesting(kind: Any, label: str) -> tuple[list[int | None], DType]:
    """The size of each list around the values, outermost first and None where it may vary; and their type."""
    sizes: list[int | None] = []
    while True:
        if isinstance(kind, pa.FixedShapeTensorType) and list(kind.permutation or ()) in (
            [],
            sorted(kind.permutation or ()),
        ):
            return [*sizes, *kind.shape], _nesting(kind.value_type, label)[1]
        if (
            pa.types.is_dictionary(kind)
            or pa.types.is_list(kind)
            or pa.types.is_large_list(kind)
            or pa.types.is_fixed_size_list(kind)
        ):
            sizes += [] if pa.types.is_dictionary(kind) else [getattr(kind, "list_size", None)]
            kind = kind.value_type
        elif pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return sizes, pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        else:
            is_text = any(word in str(kind) for word in ("string", "binary")) and not pa.types.is_struct(kind)
            raise NotNumbers(f"{label} holds {'text' if is_text else kind}, not real numbers", is_text)


def _flatten(array: Any, label: str, first: int) -> tuple[list[Array], Array]:
    """The lengths of the lists at each depth, and the values. `first` is the table's row at which `array` begins."""
    lengths, rows = [], len(array)
    while True:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        array = array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array
        is_ragged = isinstance(array, pa.ListArray | pa.LargeListArray)
        if array.null_count and not is_ragged:
            raise InputError(
                f"{label} holds a null value, in one of the table's rows {first} to "
                f"{first + rows - 1}. Fill it, or drop the row"
            )
        if is_ragged and array.null_count:  # a null list is an empty sequence
            lengths.append(array.value_lengths().fill_null(0).to_numpy())
            array = array.flatten()
        elif is_ragged:
            offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
            lengths.append(np.diff(offsets))
            array = array.values[offsets[0] : offsets[-1]]
        elif isinstance(array, pa.FixedSizeListArray):
            size = array.type.list_size
            lengths.append(np.broadcast_to(size, len(array)))
            array = array.values[array.offset * size : (array.offset + len(array)) * size]
        else:
            return lengths, array.to_numpy(zero_copy_only=False)


class Redecoded(Linear):
    """Values that are decoded again as they are read."""

    gap, is_direct = WINDOW, False

    def __init__(self, label: str, count: int, dtype: DType, batches: Callable[[], Iterator[Any]]) -> None:
        super().__init__(label, [count], dtype)
        self._batches, self._rest, self._first, self._kept = batches, batches(), 0, np.empty(0, dtype)

    def entries(self, first: int, count: int, access: Access) -> Array:
        if first < self._first:
            self._rest, self._first, self._kept = self._batches(), 0, self._kept[:0]
        values, filled = np.empty(count, self.dtype), 0
        with reading(self.label):
            while filled < count:
                part = self._kept[first + filled - self._first :][: count - filled]
                values[filled : filled + len(part)], filled = part, filled + len(part)
                if filled < count:
                    self._first, self._kept = (
                        self._first + len(self._kept),
                        _flatten(next(self._rest), self.label, 0)[1],
                    )
        return values


class Column(View, Linear):
    inner: Linear

    def __init__(self, values: Linear, shape: Shape, lod: list[Source], ragged: "Column | None" = None) -> None:
        super().__init__(values, shape, values.dtype)
        self.lod, self._ragged, self.storage = lod, ragged, "column"

    def entries(self, first: int, count: int, access: Access) -> Array:
        return self.inner.entries(first, count, access)

    def ragged(self) -> Source:
        return self._ragged or self


class _Level:
    """The offsets of one depth of lists, as they come."""

    def __init__(self, label: str) -> None:
        self.label, self.scratch, self.count, self.total, self.lengths = label, Scratch(label), 0, 0, set[int]()
        self.scratch.write(0, bytes(8))

    def add(self, lengths: Array) -> None:
        if len(lengths):
            offsets = lengths.cumsum(dtype=np.int64) + self.total
            self.scratch.write(self.scratch.size, offsets.view(np.uint8))
            self.count, self.total = self.count + len(lengths), int(offsets[-1])
            self.lengths |= {int(lengths.min()), int(lengths.max())} if len(self.lengths) < 2 else set()

    def source(self) -> Source:
        return Raw(self.label, [self.count + 1], np.dtype(np.int64), self.scratch, 0)


class Table(Container):
    def __init__(self, data: LocalBytes, label: str) -> None:
        super().__init__(label, data.version)
        self._data, self._head = data, data.view(0, 4).tobytes()
        self._schema = self._parquet().schema_arrow if self._head == b"PAR1" else self._ipc().schema
        metadata = {key.decode(errors="replace"): value for key, value in (self._schema.metadata or {}).items()}
        self._metadata = {key: value for key, value in metadata.items() if key not in OWN_METADATA}

    def _file(self) -> Any:
        """With a position of its own, on the version that was opened."""
        file = pa.OSFile(f"/proc/self/fd/{self._data.fd}" if os.path.isdir("/proc/self/fd") else self.label)
        assert self.version
        self.version.require(os.fstat(file.fileno()))
        return file

    def _parquet(self, metadata: Any = None) -> Any:
        from pyarrow import parquet

        return parquet.ParquetFile(
            self._file(), metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )

    def _ipc(self, *columns: int) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=list(columns))
        return (pa.ipc.open_file if self._head == b"ARRO" else pa.ipc.open_stream)(self._file(), options=options)

    def _ipc_batches(self, name: str) -> Iterator[Any]:
        reader = self._ipc(self._schema.get_field_index(name))
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if self._head == b"ARRO" else reader:
            batch.validate(full=True)  # nothing else checks that its offsets lie inside its values
            yield batch.column(0)

    def _group_bytes(self, metadata: Any, name: str, itemsize: int) -> list[int]:
        schema = metadata.schema
        leaves = [at for at in range(metadata.num_columns) if f"{schema.column(at).path}.".startswith(f"{name}.")]
        return [
            itemsize * sum(metadata.row_group(group).column(at).num_values for at in leaves)
            for group in range(metadata.num_row_groups)
        ]

    def _parquet_batches(self, name: str, itemsize: int) -> Iterator[Any]:
        metadata = self._parquet().metadata
        sizes = self._group_bytes(metadata, name, itemsize)

        def decode(group: int) -> Iterator[Any]:
            rows = max(metadata.row_group(group).num_rows * BATCH // max(sizes[group], BATCH), 1)
            return (
                batch.column(name)
                for batch in self._parquet(metadata).iter_batches(rows, [group], [name], use_threads=False)
            )

        ahead = min(threads.usable_cores(), SIDE_BY_SIDE) if max(sizes, default=0) <= SMALL_GROUP else 0
        if ahead < 2:
            yield from (array for group in range(len(sizes)) for array in decode(group))
            return
        errands = [threads.Errand(partial(lambda group: list(decode(group)), group)) for group in range(len(sizes))]
        try:
            for errand in errands[:ahead]:
                errand.start()
            for group, errand in enumerate(errands):
                arrays = errand.result()
                for later in errands[group + ahead : group + ahead + 1]:
                    later.start()
                yield from arrays
        finally:
            for errand in errands:
                errand.settle()

    def names(self) -> list[str]:
        return list(dict.fromkeys(self._schema.names))

    def attributes(self) -> list[str]:
        return list(self._metadata)

    def attribute(self, name: str) -> Any:
        return self._metadata[name].decode(errors="replace")

    def _open(self, name: str) -> Source:
        label = self.label_of(name)
        if self._schema.get_field_index(name) < 0:
            raise InputError(f"{self.label} has several columns that are all named {name}")
        sizes, dtype = _nesting(self._schema.field(name).type, label)
        depth = max((at + 1 for at, size in enumerate(sizes) if size is None), default=0)
        batches, scratch = partial(self._ipc_batches, name), None
        if self._head == b"PAR1":
            batches = partial(self._parquet_batches, name, dtype.itemsize)
            needed = sum(self._group_bytes(self._parquet().metadata, name, dtype.itemsize))
            scratch = (
                Scratch(label)
                if 4 * needed < shutil.disk_usage(tempfile.gettempdir()).free and needed < MOST_UNPACKED
                else None
            )
        levels, rows, count = [_Level(f"{label}'s lists") for _ in range(depth)], 0, 0
        for array in batches():
            lengths, values = _flatten(array, label, rows)
            for level, each in zip(levels, lengths, strict=False):
                level.add(each)
            if scratch:
                scratch.write(scratch.size, values.view(np.uint8))
            rows, count = rows + len(array), count + len(values)
        stored = Raw(label, [count], dtype, scratch, 0) if scratch else Redecoded(label, count, dtype, batches)
        fixed, lod = tuple(size or 0 for size in sizes[depth:]), [level.source() for level in levels]
        ragged = Column(stored, (levels[-1].total if levels else rows, *fixed), lod)
        if levels and len(levels[-1].lengths) == 1:
            return Column(stored, (levels[-1].count, *levels[-1].lengths, *fixed), lod[:-1], ragged)
        return ragged


open_file = Table
