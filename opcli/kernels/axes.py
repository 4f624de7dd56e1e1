"""Copies of an array with one axis moved to the end, or with the last one moved back, on either device."""

import math
from typing import Any

import numpy as np

from opcli.host import Shape, from_end, to_end
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, turn_square

SQUARE = 16
TILE = 8 * SQUARE


def transpose_entry(i: int, x: Matrix, out: Matrix) -> None:
    """`x` is matrices [A, B], one below the other, and `out` the same as [B, A]."""
    row = i // out.shape[1]
    column = i - row * out.shape[1]
    matrix = row // x.shape[1]
    out[row, column] = x[matrix * out.shape[1] + column, row - matrix * x.shape[1]]


def transpose_tiles(start: int, stop: int, x: Matrix, out: Matrix) -> None:
    """As `transpose_entry`, for the CPU. A square that would pass the edge moves back, and copies some again."""
    height = out.shape[1]
    width = x.shape[1]
    down = (height + TILE - 1) // TILE
    across = (width + TILE - 1) // TILE
    for item in range(start, stop):
        matrix = item // (down * across)
        top = item % down * TILE
        left = item // down % across * TILE
        bottom = min(top + TILE, height)
        right = min(left + TILE, width)
        if min(height, width) >= SQUARE:
            for a in range(top, bottom, SQUARE):
                row = min(a, height - SQUARE)
                for b in range(left, right, SQUARE):
                    column = min(b, width - SQUARE)
                    turn_square(x, matrix * height + row, column, out, matrix * width + column, row)
        elif height < width:
            for a in range(top, bottom):
                for b in range(left, right):
                    out[matrix * width + b, a] = x[matrix * height + a, b]
        else:
            for b in range(left, right):
                for a in range(top, bottom):
                    out[matrix * width + b, a] = x[matrix * height + a, b]


def _transposed(launcher: Launcher, array: Any, height: int, width: int, shape: Shape) -> Any:
    """`array` as matrices [height, width], with each one transposed, in `shape`."""
    if min(height, width) <= 1 or array.size == 0:
        return array.reshape(shape)
    bits = np.dtype(f"i{array.dtype.itemsize}")
    x = array.reshape(-1, width).view(bits)
    out = launcher.empty((array.size // height, height), bits)
    if launcher.module == "cpu":
        tiles = len(x) // height * -(-height // TILE) * -(-width // TILE)
        launcher.run(transpose_tiles, tiles, 2 * x.nbytes / tiles, np.require(x, requirements=["C", "A"]), out)
    else:
        launcher.run(transpose_entry, array.size, 0, x, out)
    return out.view(array.dtype).reshape(shape)


def moved_to_end(launcher: Launcher, array: Any, axis: int) -> Any:
    """An array that is not in C order is only viewed so, as it may well be a view of what is wanted."""
    if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
        return np.moveaxis(array, axis, -1)
    shape = array.shape
    return _transposed(launcher, array, shape[axis], math.prod(shape[axis + 1 :]), to_end(shape, axis))


def moved_from_end(launcher: Launcher, array: Any, axis: int) -> Any:
    shape = array.shape
    return _transposed(launcher, array, math.prod(shape[axis:-1]), shape[-1], from_end(shape, axis))
