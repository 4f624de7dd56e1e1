"""Arrow's types and arrays as shapes, lengths and values."""

from typing import Any, NamedTuple

import numpy as np

from opcli.errors import InputError, NotNumbers
from opcli.host import Array, DType

try:
    import pyarrow as pa
except ImportError as error:
    raise InputError("Parquet and Arrow files need pyarrow: install opcli with the extra [arrow]") from error

__all__ = ["Flat", "Nesting", "flatten", "nesting", "pa"]
LISTS = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType
TEXTS = "string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary"


class Nesting(NamedTuple):
    sizes: list[int | None]
    """The size of each list around the values, outermost first, and None where it may vary."""
    dtype: DType


class Flat(NamedTuple):
    lengths: list[Array]
    """The lengths of the lists at each depth."""
    values: Array


def _axes(kind: Any) -> list[int]:
    """For each axis of a tensor type, its place among the axes as they are stored."""
    return list(kind.permutation or range(len(kind.shape)))


def nesting(kind: Any, label: str) -> Nesting:
    sizes: list[int | None] = []
    while True:
        if isinstance(kind, pa.FixedShapeTensorType):
            sizes += [kind.shape[axis] for axis in _axes(kind)]
            kind = kind.value_type
        elif isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        elif isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
            kind = kind.value_type
        elif pa.types.is_fixed_size_list(kind) or type(kind) in LISTS:
            sizes.append(getattr(kind, "list_size", None))
            kind = kind.value_type
        elif pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return Nesting(sizes, pa.array([], kind).to_numpy(zero_copy_only=False).dtype)
        elif pa.types.is_null(kind):  # how pandas saves lists that are all empty
            return Nesting(sizes, np.dtype(np.float64))
        else:
            is_text = str(kind).partition("[")[0] in TEXTS
            raise NotNumbers(f"{label} holds {'text' if is_text else kind}, not real numbers", is_text)


def _null(array: Any, lengths: list[Array], label: str, first: int) -> NotNumbers:
    row = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
    for each in reversed(lengths):
        row = int(np.searchsorted(each.cumsum(), row, "right"))
    return NotNumbers(
        f"{label} holds a null value in row {first + row:,}. pandas saves NaN as null. Fill it, or drop the row"
    )


def flatten(array: Any, label: str, first: int = 0) -> Flat:
    """`first` is the table's row at which `array` begins."""
    lengths: list[Array] = []
    tensor = None
    while True:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            tensor = kind if isinstance(kind, pa.FixedShapeTensorType) else tensor
            array = array.storage
        elif isinstance(kind, pa.DictionaryType):
            array = array.dictionary_decode()
        elif isinstance(kind, pa.RunEndEncodedType):
            from pyarrow import compute

            array = compute.run_end_decode(array)
        elif isinstance(array, pa.ListArray | pa.LargeListArray) and len(array) and not array.null_count:
            offsets = array.offsets.to_numpy()  # quicker than the next branch, which imports pyarrow.compute
            lengths.append(np.diff(offsets))
            array = array.values[offsets[0] : offsets[-1]]
        elif type(kind) in LISTS:  # a null list is an empty sequence
            lengths.append(array.value_lengths().fill_null(0).to_numpy())
            array = array.flatten()
        elif array.null_count:
            raise _null(array, lengths, label, first)
        elif pa.types.is_fixed_size_list(kind):
            size = kind.list_size
            lengths.append(np.broadcast_to(size, len(array)))
            array = array.values[array.offset * size : (array.offset + len(array)) * size]
        else:
            break
    values = array.to_numpy(zero_copy_only=False) if len(array) else np.empty(0, nesting(kind, label).dtype)
    if tensor and len(values):
        values = values.reshape(-1, *tensor.shape).transpose(0, *(axis + 1 for axis in _axes(tensor))).ravel()
    return Flat(lengths, values)
