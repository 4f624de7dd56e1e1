"""ZIP archives, as NPZ and PyTorch's checkpoints are. A member that is not compressed is mapped where it lies."""

import os
import struct
import threading
import zipfile

from opcli.errors import Damaged
from opcli.host import Array
from opcli.storage.raw import Bytes, LocalBytes, Part
from opcli.storage.scratch import Scratch
from opcli.storage.source import WINDOW, reading

LOCAL_HEADER = 30  # bytes before a member's name
LONGEST_DESCRIPTOR = 24  # bytes after its data
MOST_DEFLATED = 1032  # the highest ratio that deflate can reach
STEP = 1 << 20  # bytes


class Stored(Part):
    """An uncompressed member. Its checksum is kept up as its bytes go by."""

    def __init__(self, label: str, data: LocalBytes, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(data, start, info.file_size)
        self._label = label
        self._expected = info.CRC
        self._crc = 0
        self._summed = 0
        """The bytes that `_crc` covers."""
        self._lock = threading.Lock()  # tensors that share a storage are read by different threads

    def _sum(self, data: Array) -> None:
        from zlib_ng import zlib_ng

        self._crc = zlib_ng.crc32(data.data, self._crc)
        self._summed += len(data)

    def _sum_up_to(self, end: int) -> None:
        while self._summed < end:
            self._sum(super().view(self._summed, min(end - self._summed, WINDOW)))

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        values = super().view(offset, size, scattered)
        with self._lock:
            self._sum_up_to(offset)
            if self._summed < offset + size:
                self._sum(values[self._summed - offset :])
        return values

    def verify(self) -> None:
        with reading(self._label), self._lock:
            self._sum_up_to(self.size)
        if self._crc != self._expected:
            raise Damaged(f"{self._label} is damaged: it fails its checksum (CRC-32)")


class Archive:
    def __init__(self, data: LocalBytes) -> None:
        self.data = data
        self._file = os.fdopen(data.fd, "rb", closefd=False)
        self.zip = zipfile.ZipFile(self._file)
        self._starts: dict[int, int] = {}
        """Where each member's data begin, by the offset of its header."""
        self._check_directory()

    def _check_directory(self) -> None:
        """The directory has no checksum, so it is held against the members' own headers. Else one could vanish."""
        end = 0
        for info in (*sorted(self.zip.infolist(), key=lambda info: info.header_offset), None):
            start = info.header_offset if info else self.zip.start_dir
            if start - end > LONGEST_DESCRIPTOR and b"PK\3\4" in self.data.view(end, LONGEST_DESCRIPTOR + 1).tobytes():
                raise ValueError("its directory leaves a member out")
            if info:
                name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
                header = self.data.view(start, LOCAL_HEADER + len(name)).tobytes()
                lengths = struct.unpack_from("<HH", header, LOCAL_HEADER - 4)
                if (lengths[0], header[LOCAL_HEADER:]) != (len(name), name):
                    raise ValueError(f"its directory lists {info.filename}, which is not that member's own name")
                self._starts[start] = start + LOCAL_HEADER + sum(lengths)
                end = self._starts[start] + info.compress_size

    def can_hold(self, info: zipfile.ZipInfo) -> bool:
        """Whether the archive is large enough for the size that a member claims."""
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MOST_DEFLATED}.get(info.compress_type)
        return ratio is None or info.file_size <= ratio * self.data.size

    def unchecked(self, info: zipfile.ZipInfo) -> Bytes:
        """An uncompressed member that has no checksum."""
        return Part(self.data, self._starts[info.header_offset], info.file_size)

    def member(self, info: zipfile.ZipInfo, label: str) -> Bytes:
        """A compressed one is unpacked into a scratch file."""
        if info.compress_type == zipfile.ZIP_STORED:
            return Stored(label, self.data, self._starts[info.header_offset], info)
        scratch = Scratch(label)
        with reading(label), self.zip.open(info) as stream:
            while data := stream.read(STEP):
                scratch.append(data)
        return scratch

    def close(self) -> None:
        self.zip.close()
        self._file.close()
