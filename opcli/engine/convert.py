"""From the types in which people save numbers to the ones in which kernels take them."""

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType, Shape

FLOAT32, FLOAT64, INT32, INT64 = map(np.dtype, ("f4", "f8", "i4", "i8"))


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"


def float_type(dtypes: list[DType]) -> DType:
    return FLOAT32 if all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes) else FLOAT64


def position(shape: Shape, row: int, column: int) -> str:
    """`[7, 3]`, for an entry of a tensor that is seen as a matrix."""
    return str([int(row), *map(int, np.unravel_index(column, shape[1:]))][: len(shape)])


def _check_whole(rows: Array, label: str, shape: Shape, start: int) -> None:
    if is_float(rows.dtype):
        digits = 8 if rows.dtype.name == "bfloat16" else np.finfo(rows.dtype).nmant + 1
        values = rows if rows.dtype.itemsize > 2 else rows.astype(FLOAT32)
        bad = (values != np.rint(values)) | (np.abs(values) > 2.0**digits)
    elif rows.dtype.kind == "u" and rows.dtype.itemsize == 8:
        digits, bad = 63, rows >= 2**63
    else:
        return
    if bad.any():
        row, column = divmod(int(bad.argmax()), rows.shape[1])
        value = rows[row, column]
        problem = "but an index is a whole number"
        if float(value).is_integer():
            problem = (
                f"beyond 2^{digits}, the largest index that {rows.dtype.name} can be trusted with. Save it as int64"
            )
        raise InputError(f"{label}{position(shape, start + row, column)} is {value!s}, {problem}")


def convert(rows: Array, dtype: DType, label: str, shape: Shape, start: int = 0) -> Array:
    """A matrix as kernels want it: of `dtype`, native, aligned, in C order and read-only. Copied only if need be."""
    if dtype.kind == "i":
        _check_whole(rows, label, shape, start)
    if rows.dtype != dtype or not (rows.flags.c_contiguous and rows.flags.aligned):
        with np.errstate(over="ignore", invalid="ignore"):
            rows = np.array(rows, dtype, order="C")
    rows = rows.view(dtype)  # drops h5py's notes on the type, and gives a view whose flags are ours to set
    rows.flags.writeable = False
    return rows
