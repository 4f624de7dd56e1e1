"""Pieces of the formulas that several references share. Plain NumPy, and nothing from the kernels."""

import numpy as np

from opcli.host import Array
from opcli.ops.case import Tensors


def tol(values: Array) -> Array:
    return np.where(np.isinf(values), np.copysign(1e20, values), values)


def row_sparse(name: str, dense: Array, used: Array) -> Tensors:
    rows = np.unique(used)
    return {name: dense[rows], f"{name}@ROWS": rows, f"{name}@HEIGHT": np.array(len(dense), np.int64)}
