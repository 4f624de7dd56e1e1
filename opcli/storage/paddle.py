"""One variable, as Paddle's `save` writes it. All numbers are little-endian.

    uint32 0 | uint64 levels | for each: uint64 bytes, uint64 offsets | uint32 0 | int32 size | description | data

The description is a protobuf message: field 1 is the type, and the repeated field 2 the dimensions.
"""

from collections.abc import Iterator

import numpy as np

from opcli.errors import InputError
from opcli.storage.raw import Bytes, Raw
from opcli.storage.source import Container, OneTensor

TYPES = {0: "?", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1"}
MOST_LEVELS, MOST_AXES, LONGEST_DESCRIPTION = 64, 32, 1024


def looks_like(head: bytes) -> bool:
    return len(head) >= 12 and not any(head[:4]) and int.from_bytes(head[4:12], "little") <= MOST_LEVELS


def _varints(message: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in message:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0
    if shift:
        raise ValueError("its description ends inside a number")


def _describe(message: bytes) -> tuple[int, list[int]]:
    numbers = list(_varints(message))
    keys, values = numbers[::2], numbers[1::2]
    # A key is the field's number times 8, as both fields are plain varints.
    if keys != [8] + [16] * (len(values) - 1) or not values or len(values) > MOST_AXES or max(values) >= 2**63:
        raise ValueError("its description is not that of a Paddle tensor")
    return values[0], values[1:]


def open_variable(data: Bytes, label: str, name: str) -> Container:
    position = 0

    def take(size: int) -> bytes:
        nonlocal position
        if position + size > data.size:
            raise ValueError("it ends inside its header")
        position += size
        return data.view(position - size, size).tobytes()

    def number(size: int) -> int:
        return int.from_bytes(take(size), "little")

    number(4)
    levels = []
    for level in range(number(8)):
        count, spare = divmod(number(8), 8)
        if spare:
            raise ValueError(f"LoD level {level} is not a whole number of offsets")
        levels.append(Raw(f"{label}: LoD level {level}", [count], np.dtype("<u8"), data, position))
        position += 8 * count
    version, size = number(4), number(4)
    if version or size > LONGEST_DESCRIPTION:
        raise ValueError("its header is not that of a Paddle tensor")
    code, shape = _describe(take(size))
    if code not in TYPES:
        raise InputError(f"{label} holds Paddle's type number {code}, which is not read. Save it as float32")
    source = Raw(label, shape, np.dtype(TYPES[code]), data, position)
    if spare := data.size - position - source.nbytes:
        raise InputError(
            f"{label} goes on for {spare} bytes after its first variable: it is damaged, or several variables "
            "were saved together. Save each to its own file"
        )
    source.lod = list(levels)
    return OneTensor(label, name, source)
