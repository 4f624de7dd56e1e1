"""Writers of the formats that opcli only reads."""

import struct

import h5py
import numpy as np
from helpers import save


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
