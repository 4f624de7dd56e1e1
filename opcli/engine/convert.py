"""From the types in which people save numbers to the ones in which kernels take them."""

from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType, Shape, is_bfloat16, is_float, widened

FLOAT32, FLOAT64, INT32, INT64 = map(np.dtype, ("f4", "f8", "i4", "i8"))


def float_type(dtypes: list[DType]) -> DType:
    return FLOAT32 if all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes) else FLOAT64


def position(shape: Shape, entry: int) -> str:
    """`[7, 3]`, for an entry that is counted in C order."""
    return str([int(at) for at in np.unravel_index(entry, shape)])


def _check_whole(rows: Array, label: str, shape: Shape, start: int, hint: str) -> None:
    if is_float(rows.dtype):
        digits = 8 if rows.dtype.name == "bfloat16" else np.finfo(rows.dtype).nmant + 1
        values = widened(rows)
        bad = (values != np.rint(values)) | (np.abs(values) > 2.0**digits)
    elif rows.dtype.kind == "u" and rows.dtype.itemsize == 8:
        digits, bad = 63, rows >= 2**63
    else:
        return
    if bad.any():
        value = widened(rows).flat[at := int(bad.argmax())]
        problem = "but an index is a whole number" + hint
        if float(value).is_integer():
            problem = (
                f"beyond 2^{digits}, the largest index that {rows.dtype.name} can be trusted with. Save it as int64"
            )
        raise InputError(f"{label}{position(shape, start * rows.shape[1] + at)} is {value!s}, {problem}")


def convert(rows: Any, dtype: DType, label: str, shape: Shape, start: int = 0, hint: str = "") -> Any:
    """A matrix as kernels want it: of `dtype`, native, aligned and in C order. It is copied only if need be."""
    if rows.dtype == dtype and not isinstance(rows, np.ndarray):  # it is on a GPU
        return rows
    rows = np.asarray(rows)
    if dtype.kind == "i":
        _check_whole(rows, label, shape, start, hint)
    if rows.dtype != dtype or not (rows.flags.c_contiguous and rows.flags.aligned):
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(
                widened(rows) if is_bfloat16(rows.dtype) and rows.dtype != dtype else rows, dtype, order="C"
            )
    return rows
