"""Writes NPZ. Its members are not compressed, so each row has its place from the start, and the headers come last."""

import io
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from zlib_ng import zlib_ng

from opcli.storage.atomic import Unfinished
from opcli.storage.sink import Contents, Layout, RawSink, read_at, write_at

STEP = 1 << 20  # bytes
ZIP64 = 45  # the version that reads it
UTF8_NAME = 0x800  # a flag
FIRST_DAY = 0x21  # 1 January 1980
ELSEWHERE = 0xFFFFFFFF  # in place of a size or an offset that the ZIP64 field holds
LOCAL_HEADER = 30 + 20  # bytes besides the name


class _Member(NamedTuple):
    name: bytes
    start: int
    head: bytes
    """What is known of its data: the header of a tensor, or all of an attribute."""
    size: int

    @property
    def data_start(self) -> int:
        return self.start + LOCAL_HEADER + len(self.name)

    def _common(self, crc: int, extra: int) -> bytes:
        """What its own header and the directory have in common."""
        return struct.pack(
            "<5H3I2H", ZIP64, UTF8_NAME, 0, 0, FIRST_DAY, crc, ELSEWHERE, ELSEWHERE, len(self.name), extra
        )

    def header(self, crc: int) -> bytes:
        return b"PK\3\4" + self._common(crc, 20) + self.name + struct.pack("<2H2Q", 1, 16, self.size, self.size)

    def entry(self, crc: int) -> bytes:
        fields = struct.pack("<H", ZIP64) + self._common(crc, 28) + struct.pack("<3H2I", 0, 0, 0, 0, ELSEWHERE)
        return b"PK\1\2" + fields + self.name + struct.pack("<2H3Q", 1, 24, self.size, self.size, self.start)


def _ending(count: int, start: int, size: int) -> bytes:
    """The records after a directory of `count` members."""
    return b"".join(
        (
            struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, ZIP64, ZIP64, 0, 0, count, count, size, start),
            struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1),
            struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, size, min(start, ELSEWHERE), 0),
        )
    )


class NpzSink(RawSink):
    def __init__(self, layouts: Mapping[str, Layout], attributes: Mapping[str, Any], file: Unfinished) -> None:
        self._attributes = attributes
        self._members: list[_Member] = []
        self._end = 0
        offsets = {}
        for name, layout in layouts.items():
            header = {"descr": npy_format.dtype_to_descr(layout.dtype), "fortran_order": False, "shape": layout.shape}
            npy_format.write_array_header_1_0(head := io.BytesIO(), header)
            offsets[name] = self._add(name, head.getvalue(), layout.nbytes)
        os.ftruncate(file.fd, self._end)
        super().__init__(layouts, file, offsets)

    def _add(self, name: str, head: bytes, more: int = 0) -> int:
        """Returns where the `more` bytes after `head` go."""
        member = _Member(f"{name}.npy".encode(), self._end, head, len(head) + more)
        self._members.append(member)
        self._end = member.data_start + member.size
        return self._end - more

    def _crc(self, member: _Member) -> int:
        crc = zlib_ng.crc32(member.head)
        for at in range(len(member.head), member.size, STEP):
            size = min(member.size - at, STEP)
            crc = zlib_ng.crc32(read_at(self.file.fd, member.data_start + at, (size,), np.dtype("u1")).data, crc)
        return crc

    def close(self) -> None:
        for name, value in {**self._attributes, **self.totals}.items():
            npy_format.write_array(whole := io.BytesIO(), np.asarray(value), allow_pickle=False)
            self._add(name, whole.getvalue())
        directory = b""
        for member in self._members:
            crc = self._crc(member)
            write_at(self.file.fd, member.start, member.header(crc) + member.head)
            directory += member.entry(crc)
        write_at(self.file.fd, self._end, directory + _ending(len(self._members), self._end, len(directory)))


@contextmanager
def writing(contents: Contents, file: Unfinished) -> Iterator[RawSink]:
    yield (sink := NpzSink(contents.layouts, contents.attributes, file))
    sink.close()
