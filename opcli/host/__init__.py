"""What opcli takes from the machine that it runs on: arrays, threads, memory, time and signals."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]


def distinct(values: Array) -> Array:
    """The different integers, ascending. `np.unique` hashes them, which is many times slower than sorting."""
    values = np.sort(values, axis=None)
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def named_dtype(name: str) -> DType:
    """NumPy itself knows no bfloat16, and the package that adds it is imported only for it."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"
