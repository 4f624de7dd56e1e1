"""What opcli takes from the machine that it runs on: arrays, threads, memory and time."""

from typing import Any, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")
PLAIN_TYPES = "float32", "float64"
HALF_TYPES = "float16", "bfloat16"
FLOAT_TYPES = PLAIN_TYPES + HALF_TYPES
FLOAT32, FLOAT64, INT32, INT64 = map(np.dtype, ("f4", "f8", "i4", "i8"))


def to_end(axes: tuple[T, ...], axis: int) -> tuple[T, ...]:
    """A shape or a position, with one axis moved to the end."""
    return *axes[:axis], *axes[axis + 1 :], axes[axis]


def from_end(axes: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return *axes[:axis], axes[-1], *axes[axis:-1]


def distinct(values: Array) -> Array:
    """The different integers, ascending. `np.unique` hashes them, which is many times slower than sorting."""
    values = np.sort(values, axis=None)
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


class bfloat(np.void):  # type: ignore[misc]
    """NumPy names a type of this class after it and its size in bits."""


BFLOAT16: DType = np.dtype((bfloat, 2))
"""bfloat16 as files hold it. Kernels take it, and NumPy can move it but not compute with it: see `widened`.

It spares a run the import of ml_dtypes, which takes longer than a small run does.
"""


def named_dtype(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def arithmetic_dtype(name: str) -> DType:
    """As `named_dtype`, but NumPy can compute with its bfloat16, which is that of ml_dtypes."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ in ("bfloat", "bfloat16")


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def widened(values: Array) -> Array:
    """In a type that NumPy computes in at full speed: in native byte order, and with 16-bit floats as float32."""
    if values.itemsize != 2 and values.dtype.isnative:
        return values
    if is_bfloat16(values.dtype):
        return np.asarray(np.left_shift(values.view(np.uint16), 16, dtype=np.uint32)).view(np.float32)
    is_half = values.dtype.kind == "f" and values.dtype.itemsize == 2
    return values.astype(np.float32 if is_half else native(values.dtype), copy=False)


def plain(value: Any) -> Any:
    """NumPy's scalars, one-element arrays and bytes as Python's numbers and text."""
    if isinstance(value, np.ndarray | np.generic):
        value = widened(np.asarray(value)) if is_bfloat16(value.dtype) else value
        value = value.item() if value.size == 1 else [plain(item) for item in np.ravel(value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
