"""Variables, as Paddle's `save` writes them, one after another. All numbers are little-endian.

    LoDTensor     uint32 0 | uint64 levels | for each: uint64 bytes, uint64 offsets | tensor
    SelectedRows  uint32 0 | uint64 count | int64 rows | int64 height | tensor
    tensor        uint32 0 | int32 size | description | data

The description is a protobuf message: field 1 is the type, and the repeated field 2 the dimensions.
"""

from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from opcli.errors import NotNumbers
from opcli.host import DType, named_dtype
from opcli.storage.container import Container, OneTensor
from opcli.storage.raw import Bytes, Raw
from opcli.storage.source import Source, SparseRows

TYPES = {0: "?", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1", 22: "bfloat16"}
MOST_LEVELS = 64
MOST_AXES = 32
LONGEST_DESCRIPTION = 1024


def looks_like(head: bytes, data: Bytes) -> bool:
    if len(head) < 12 or any(head[:4]):
        return False
    return int.from_bytes(head[4:12], "little") <= MOST_LEVELS or _is_selected_rows(data, 0)


def _varints(message: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in message:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0
    if shift:
        raise ValueError("its description ends inside a number")


def _describe(message: bytes) -> tuple[int, list[int]]:
    numbers = list(_varints(message))
    keys = numbers[::2]
    values = numbers[1::2]
    # A key is the field's number times 8, as both fields are plain varints.
    if keys != [8] + [16] * (len(values) - 1) or not values or len(values) > MOST_AXES or max(values) >= 2**63:
        raise ValueError("its description is not that of a Paddle tensor")
    return values[0], values[1:]


class _Reader:
    def __init__(self, data: Bytes, position: int) -> None:
        self.data = data
        self.position = position

    def take(self, size: int) -> bytes:
        if self.position + size > self.data.size:
            raise ValueError("it ends inside its header")
        self.position += size
        return self.data.view(self.position - size, size).tobytes()

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def array(self, label: str, shape: list[int], dtype: DType) -> Raw:
        source = Raw(label, shape, dtype, self.data, self.position)
        self.position += source.nbytes
        return source

    def description(self) -> tuple[int, list[int]]:
        version = self.number(4)
        size = self.number(4)
        if version or size > LONGEST_DESCRIPTION:
            raise ValueError("its header is not that of a Paddle tensor")
        return _describe(self.take(size))


def _is_selected_rows(data: Bytes, position: int) -> bool:
    """Nothing marks it, but only then does a tensor of as many rows follow a list of rows and a height."""
    try:
        reader = _Reader(data, position + 4)
        count = reader.number(8)
        reader.position += 8 * count + 8
        return reader.description()[1][:1] == [count]
    except ValueError:
        return False


def _variable(reader: _Reader, label: str) -> Source:
    is_sparse = _is_selected_rows(reader.data, reader.position)
    version = reader.number(4)
    count = reader.number(8)
    if version or (count > MOST_LEVELS and not is_sparse):
        raise ValueError("its header is not that of a Paddle variable")
    levels: list[Source] = []
    sparse = (
        SparseRows(reader.array(f"{label}: its rows", [count], np.dtype("<i8")), reader.number(8))
        if is_sparse
        else None
    )
    for level in range(0 if is_sparse else count):
        offsets, spare = divmod(reader.number(8), 8)
        if spare:
            raise ValueError(f"LoD level {level} is not a whole number of offsets")
        levels.append(reader.array(f"{label}: LoD level {level}", [offsets], np.dtype("<u8")))
    code, shape = reader.description()
    if code not in TYPES:
        raise NotNumbers(f"{label} holds Paddle's type number {code}, which opcli does not read. Save it as float32")
    source = reader.array(label, shape, named_dtype(TYPES[code]))
    source.lod = levels
    source.sparse = sparse
    return source


class Combined(Container):
    """Variables that were saved together. The file keeps no names, so they are numbered."""

    def __init__(self, data: Bytes, label: str, variables: list[Source]) -> None:
        super().__init__(label, data.version)
        self._variables = variables

    def names(self) -> list[str]:
        return list(map(str, range(len(self._variables))))

    def _open(self, name: str) -> Source:
        self._variables[int(name)].label = self.label_of(name)
        return self._variables[int(name)]


def open_file(data: Bytes, label: str) -> Container:
    reader = _Reader(data, 0)
    variables = []
    while reader.position < data.size:
        variables.append(_variable(reader, label))
    if len(variables) > 1:
        return Combined(data, label, variables)
    return OneTensor(label, data.version, PurePath(label).name, variables[0])
