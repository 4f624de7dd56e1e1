"""Chooses the way to read an HDF5 dataset: mapped, chunk by chunk on every core, or through h5py."""

import importlib
import math
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5t, h5z

from opcli.errors import InputError, NotNumbers
from opcli.host import DType, memory, named_dtype
from opcli.storage import hdf5_links
from opcli.storage.hdf5_filters import Pipeline
from opcli.storage.hdf5_library import Library
from opcli.storage.raw import Bytes, Fortran, Raw, is_transposed
from opcli.storage.source import Source, check_type

SMALL = 1 << 20  # bytes; h5py reads this much sooner than a kernel loads
BFLOAT16 = 15, 7, 8, 0, 7  # the sign's place, the exponent's place and size, and the fraction's


def is_plain_bitfield(stored: Any) -> bool:
    """Whether a type is a bitfield from bit 0, as PyTables' truth values are. HDF5 converts it to no integer."""
    if not isinstance(stored, h5t.TypeBitfieldID):
        return False
    first_bit = int.from_bytes(stored.encode()[-4:-2], "little")  # its description ends with that and the precision
    return first_bit == 0


def _types(dataset: Any, label: str) -> tuple[DType, Any]:
    """The type that it is read as; and its type in the file, if its bytes there are those of that type."""
    stored = dataset.get_type()
    if isinstance(stored, h5t.TypeFloatID) and stored.get_size() == 2 and stored.get_fields() == BFLOAT16:
        return (named_dtype("bfloat16"), stored) if stored.get_order() == h5t.ORDER_LE else (np.dtype("f4"), None)
    if is_plain_bitfield(stored):
        return stored.dtype, stored
    try:
        dtype = stored.dtype
    except (TypeError, ValueError) as error:
        kind = type(stored).__name__.removeprefix("Type").removesuffix("ID").lower()
        raise NotNumbers(
            f"{label} has HDF5's {kind} type of {8 * stored.get_size()} bits, which opcli does not read. "
            "Save it as float64 or int64"
        ) from error
    if h5py.check_string_dtype(dtype):
        raise NotNumbers(f"{label} holds text, not real numbers", text=True)
    check_type(label, dtype)
    return dtype, stored if stored == h5t.py_create(dtype, logical=dtype.metadata is not None) else None


def _filters(properties: Any, label: str) -> dict[int, str]:
    """The number and the name of each, in the order in which they were applied."""
    found = [properties.get_filter(at) for at in range(properties.get_nfilters())]
    names = {code: name.decode(errors="replace").partition(";")[0] or str(code) for code, _, _, name in found}
    if not all(map(h5z.filter_avail, names)):
        importlib.import_module("hdf5plugin")
    for code, name in names.items():
        if not h5z.filter_avail(code):
            raise InputError(f"{label} is compressed with the HDF5 filter {name} ({code}), which is not installed")
    return names


def open_dataset(dataset: Any, label: str, reverse: bool, data: Bytes, reader: Any) -> Source:
    dtype, as_stored = _types(dataset, label)
    properties = dataset.get_create_plist()
    layout = properties.get_layout()
    library = Library(dataset, label, reverse, dtype, as_stored)
    if layout == h5d.VIRTUAL or properties.get_external_count():
        if reader:
            raise InputError(f"{label} keeps its values in other files, which a remote shard may not")
        importlib.import_module("hdf5plugin")  # its sources may need any filter
        library.storage = "virtual" if layout == h5d.VIRTUAL else "external"
        library.files |= hdf5_links.files_behind(h5py.Dataset(dataset), label, library.sources)
    elif layout == h5d.CHUNKED:
        filters = _filters(properties, label)
        chunk = properties.get_chunk()[:: -1 if reverse else 1]
        memory.require(2 * math.prod(chunk) * dtype.itemsize, f"one chunk of {label}")
        library.storage = ", ".join([f"chunks {'×'.join(map(str, chunk))}", *filters.values()])
        library.pipeline = Pipeline.of(dataset)
        if library.nbytes > SMALL or (reader and library.nbytes):
            from opcli.storage.hdf5_chunks import chunked

            return chunked(library, chunk, library.pipeline, data, reader)
    elif as_stored is not None and dataset.get_storage_size() and (offset := dataset.get_offset()) is not None:
        if is_transposed(library.shape, reverse):
            return Fortran(Raw(label, dataset.shape, dtype, data, offset))
        return Raw(label, library.shape, dtype, data, offset)
    return library
