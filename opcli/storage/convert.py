"""From the types in which people save numbers to the ones in which kernels take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from opcli.errors import InputError, Words
from opcli.host import Array, DType, Shape, buffers, is_bfloat16, widened


def _exact_digits(dtype: DType) -> int:
    """The bits of the largest index that a float type, or uint64, can be trusted with."""
    return 63 if dtype.kind == "u" else 8 if is_bfloat16(dtype) else np.finfo(dtype).nmant + 1


def _check_whole(rows: Array, label: str, shape: Shape, start: int, hint: Sequence[Words]) -> None:
    digits = _exact_digits(rows.dtype)
    values = widened(rows)
    bad = values >= 2**63 if rows.dtype.kind == "u" else (values != np.rint(values)) | (np.abs(values) > 2.0**digits)
    if not bad.any():
        return
    value = values.flat[at := int(bad.argmax())]
    position = [int(index) for index in np.unravel_index(start * rows.shape[1] + at, shape)]
    if float(value).is_integer():
        hint = [f"beyond 2^{digits}, the largest index that {rows.dtype.name} can be trusted with. Save it as int64"]
    else:
        hint = ["but an index is a whole number", *hint]
    raise InputError(f"{label}{position} is {value!s}, ", *hint)


def is_usable(array: Any, dtype: DType) -> bool:
    """Whether kernels can take an array as it is: of `dtype`, and on a GPU or else aligned and in C order."""
    if array.dtype is not dtype and array.dtype != dtype:
        return False
    return type(array) is not ndarray or ((flags := array.flags).c_contiguous and flags.aligned)


def copied(rows: Array, dtype: DType) -> Array:
    matrix = buffers.empty(rows.shape, dtype)
    matrix[...] = rows
    return matrix


def convert(rows: Any, dtype: DType, label: str, shape: Shape, start: int = 0, hint: Sequence[Words] = ()) -> Any:
    """A matrix as kernels take it, which holds the rows from `start` on of a tensor of `shape`."""
    if is_usable(rows, dtype):
        return rows
    rows = np.asarray(rows)
    if rows.dtype == dtype or rows.dtype.kind in "ib" or (rows.dtype.kind == "u" and rows.dtype.itemsize < 8):
        return copied(rows, dtype)
    if dtype.kind == "i":
        _check_whole(rows, label, shape, start, hint)
    with np.errstate(over="ignore", invalid="ignore"):
        return copied(widened(rows) if is_bfloat16(rows.dtype) else rows, dtype)
