"""Writers of the formats that opcli only reads, and a check of what it reads."""

import struct
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from helpers import save

from opcli.host import widened
from opcli.storage.files import Files
from opcli.storage.source import Access


def _varint(value):
    return bytes([value & 127 | 128]) + _varint(value >> 7) if value > 127 else bytes([value])


def paddle_variable(array, lod=(), shape=None):
    code = {"int32": 2, "int64": 3, "float32": 5, "float64": 6}[array.dtype.name]
    description = b"\x08" + _varint(code) + b"".join(b"\x10" + _varint(size) for size in shape or array.shape)
    levels = b"".join(struct.pack(f"<Q{len(level)}Q", 8 * len(level), *level) for level in lod)
    return (
        struct.pack("<IQ", 0, len(lod))
        + levels
        + struct.pack("<Ii", 0, len(description))
        + description
        + array.tobytes()
    )


def matlab(variables, **options):
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, str):
                dataset, kind = file.create_dataset(name, data=np.uint16([[ord(c)] for c in value])), "char"
            else:
                kind = {"float32": "single", "float64": "double"}.get(value.dtype.name, value.dtype.name)
                dataset = file.create_dataset(name, data=value.T if value.size else np.uint64(value.shape), **options)
                dataset.attrs.update({} if value.size else {"MATLAB_empty": np.uint8(1)})
            dataset.attrs["MATLAB_class"] = np.bytes_(kind)
    with open("in.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return "in.mat"


def virtual(x, others):
    layout, half = h5py.VirtualLayout(x.shape, x.dtype), len(x) // 2
    for name, part in (("a.h5", slice(half)), ("b.h5", slice(half, None))):
        layout[part] = h5py.VirtualSource(str(save(name, {"part": x[part]})), "part", x[part].shape)
    with h5py.File(save("in.h5", others), "r+") as file:
        file.create_virtual_dataset("X", layout)
    return "in.h5"


def write_table(name, columns):
    table = pa.table(columns)
    if name.endswith(".parquet"):
        pq.write_table(table, name, row_group_size=2)
    elif name.endswith(".feather"):
        pyarrow.feather.write_feather(table, name, compression="zstd", chunksize=2)
    else:
        with pa.ipc.new_stream(name, table.schema) as writer:
            writer.write_table(table, 2)
    return name


def assert_reads_as(path, name, expected, rng):
    with Files() as files:
        source, access = files.file(Path(path)).tensor(name), Access(int(rng.integers(1, 4)))
        np.testing.assert_array_equal(widened(source.whole()), expected)
        for axes in range(1, expected.ndim + 1):
            flat, merged = expected.reshape(-1, *expected.shape[axes:]), source.merged(axes)
            cuts = np.unique(rng.integers(0, len(flat) + 1, 6)).tolist()
            for start, stop in (*pairwise(cuts), (0, cuts[0])):
                np.testing.assert_array_equal(widened(merged.read(start, stop, access)), flat[start:stop])
        rows = np.unique(rng.integers(0, len(expected), 5))
        np.testing.assert_array_equal(widened(source.take(rows, access)), expected[rows])
