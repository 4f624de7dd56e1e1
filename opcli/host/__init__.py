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
