"""Writes HDF5. h5py lays the file out in memory, and the rows then go to their places with plain writes.

The HDF5 library thus never meets a full disk, from which it does not recover cleanly.
"""

import io
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py

from opcli.host import DType
from opcli.storage.atomic import Unfinished
from opcli.storage.hdf5_datasets import BFLOAT16
from opcli.storage.sink import PAGE, TOTALS, Contents, Layout, RawSink, write_at

# Values that mark where the totals lie in the header, which in this version of the format has no checksum.
STAND_INS = {name: 0x5EA1_ED00_0C11_7070 + at for at, name in enumerate(TOTALS)}


class _Recording(io.RawIOBase):
    """A file that remembers its writes, and takes no room for the gaps between them."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.position = self.size = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}[whence]
        return self.position

    def write(self, data: Any) -> int:
        self.writes.append((self.position, bytes(data)))
        self.position += len(self.writes[-1][1])
        self.size = max(self.size, self.position)
        return len(self.writes[-1][1])

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size


def _file_type(dtype: DType) -> Any:
    if dtype.name != "bfloat16":
        return h5py.h5t.py_create(dtype)
    kind = h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(*BFLOAT16)
    kind.set_size(2)
    return kind


class Hdf5Sink(RawSink):
    def __init__(self, layouts: Mapping[str, Layout], attributes: Mapping[str, Any], output: Unfinished) -> None:
        recording = _Recording()
        offsets = {}
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        properties.set_obj_track_times(False)
        with h5py.File(
            recording, "w", libver=("earliest", "latest"), alignment_threshold=16 * PAGE, alignment_interval=PAGE
        ) as file:
            file.attrs.update({**attributes, **STAND_INS})
            for name, layout in layouts.items():
                group, _, member = name.rpartition("/")
                kind = _file_type(layout.dtype)
                space = h5py.h5s.create_simple(layout.shape)
                holder = file.require_group(group) if group else file
                offsets[name] = h5py.h5d.create(holder.id, member.encode(), kind, space, properties).get_offset()
        os.ftruncate(output.fd, recording.size)
        self._header = recording.writes
        super().__init__(layouts, output, offsets)

    def close(self) -> None:
        for offset, data in self._header:
            for name, stand_in in STAND_INS.items():
                data = data.replace(struct.pack("=q", stand_in), struct.pack("=q", self.totals[name]))
            write_at(self.file.fd, offset, data)


@contextmanager
def writing(contents: Contents, file: Unfinished) -> Iterator[RawSink]:
    yield (sink := Hdf5Sink(contents.layouts, contents.attributes, file))
    sink.close()
