"""The CUDA kernels of sequence-pool.

A thread has one column of one sequence, or of one piece of a long one. Neighbouring threads read neighbouring
columns, and narrow sequences share a warp. Row numbers count from the start of the whole tensor, and `x` holds its
rows from `first` on.
"""

import math
from typing import Any

from opcli.host import Array
from opcli.kernels.gpu import SIMULATED, device, first_cell, kernel, last_at_most, next_cell, refuse

SPREAD_ROWS = 3 if SIMULATED else 16  # for each search of the offsets


@device
def divisor(length: int, roots: int, real: Any) -> Any:
    """√length to the power `roots`."""
    return real(1) if roots == 0 else real(length) if roots == 2 else real(math.sqrt(real(length)))


@kernel
def add(x: Array, first: int, begins: Array, ends: Array, longest: int, roots: int, pad: Any, out: Array) -> None:
    """Sum each sequence that lies in `x` and has at most `longest` rows, four loads at a time."""
    real, cell = x.dtype.type, first_cell(x.shape[1])
    while cell[0] < len(begins):
        s, c = cell[0], cell[1]
        row, end = begins[s] - first, ends[s] - first
        length = end - row
        if length == 0:
            out[s, c] = pad
        elif row >= 0 and end <= len(x) and length <= longest:
            s0 = s1 = s2 = s3 = real(0)
            while row + 4 <= end:
                s0, s1, s2, s3 = s0 + x[row, c], s1 + x[row + 1, c], s2 + x[row + 2, c], s3 + x[row + 3, c]
                row += 4
            s0 += x[row, c] if row < end else real(0)
            s1 += x[row + 1, c] if row + 1 < end else real(0)
            s2 += x[row + 2, c] if row + 2 < end else real(0)
            out[s, c] = ((s0 + s1) + (s2 + s3)) / divisor(length, roots, real)
        cell = next_cell(cell, x.shape[1])


@device
def better(value: Any, row: int, best: Any, best_row: int, nan_wins: bool) -> tuple[Any, int]:
    wins = value > best or (nan_wins and value != value and best == best)
    return (value, row) if wins else (best, best_row)


@kernel
def maximum(
    x: Array,
    rows: Array,
    first: int,
    begins: Array,
    ends: Array,
    longest: int,
    nan_wins: bool,
    heads: Array,
    pad: Any,
    out: Array,
    index: Array,
) -> None:
    """As `add`. `rows`, if given, has the row that each entry of `x` came from.

    Unless `nan_wins`, a NaN counts only in the first row of a piece that `heads` marks.
    """
    cell = first_cell(x.shape[1])
    while cell[0] < len(begins):
        s, c = cell[0], cell[1]
        begin, end = begins[s] - first, ends[s] - first
        if begin == end:
            out[s, c] = pad
            if len(index):
                index[s, c] = -1
        elif begin >= 0 and end <= len(x) and end - begin <= longest:
            best, at = x[begin, c] if len(heads) == 0 or heads[s] else x.dtype.type(-math.inf), begin
            for r0 in range(begin, end, 4):  # past the end the last row is looked at again, and cannot win twice
                r1, r2, r3 = min(r0 + 1, end - 1), min(r0 + 2, end - 1), min(r0 + 3, end - 1)
                v0, v1, v2, v3 = x[r0, c], x[r1, c], x[r2, c], x[r3, c]
                best, at = better(v0, r0, best, at, nan_wins)
                best, at = better(v1, r1, best, at, nan_wins)
                best, at = better(v2, r2, best, at, nan_wins)
                best, at = better(v3, r3, best, at, nan_wins)
            out[s, c] = best
            if len(index):
                index[s, c] = rows[at, c] if len(rows) else at + first
        cell = next_cell(cell, x.shape[1])


@kernel
def deliver(merged: Array, sequences: Array, offsets: Array, roots: int, out: Array) -> None:
    """The merged pieces go to their sequences, scaled."""
    cell = first_cell(out.shape[1])
    while cell[0] < len(sequences):
        s = sequences[cell[0]]
        out[s, cell[1]] = merged[cell[0], cell[1]] / divisor(offsets[s + 1] - offsets[s], roots, merged.dtype.type)
        cell = next_cell(cell, out.shape[1])


@kernel
def copy_rows(source: Array, targets: Array, out: Array) -> None:
    """Row k goes to row `targets[k]`, or to row k if there are no targets."""
    cell = first_cell(out.shape[1])
    while cell[0] < len(source):
        out[targets[cell[0]] if len(targets) else cell[0], cell[1]] = source[cell[0], cell[1]]
        cell = next_cell(cell, out.shape[1])


@kernel
def pick(x: Array, first: int, offsets: Array, last: bool, pad: Any, out: Array) -> None:
    """Copy each sequence's first or last row, if it lies in `x`."""
    cell = first_cell(out.shape[1])
    while cell[0] < len(out):
        s, c = cell[0], cell[1]
        row = (offsets[s + 1] - 1 if last else offsets[s]) - first
        if offsets[s] == offsets[s + 1]:
            out[s, c] = pad
        elif 0 <= row < len(x):
            out[s, c] = x[row, c]
        cell = next_cell(cell, out.shape[1])


@kernel
def spread(dy: Array, first: int, offsets: Array, roots: int, dx: Array) -> None:
    """A thread has one column of a few rows, whichever sequences they belong to."""
    cell = first_cell(dx.shape[1])
    while cell[0] * SPREAD_ROWS < len(dx):
        row, c = cell[0] * SPREAD_ROWS, cell[1]
        bottom, s = min(row + SPREAD_ROWS, len(dx)), last_at_most(offsets, len(dy), first + row)
        while row < bottom:
            end = min(offsets[s + 1] - first, bottom)
            if end > row:
                slope = dy[s, c] / divisor(offsets[s + 1] - offsets[s], roots, dx.dtype.type)
                while row < end:
                    dx[row, c] = slope
                    row += 1
            s += 1
        cell = next_cell(cell, dx.shape[1])


@kernel
def route(dy: Array, first: int, offsets: Array, index: Array, last: bool, dx: Array, fault: Array) -> None:
    """Each entry's gradient goes to the row that `index` names; without one, to the first or last row."""
    cell = first_cell(dy.shape[1])
    while cell[0] < len(dy):
        s, c = cell[0], cell[1]
        begin, end = offsets[s], offsets[s + 1]
        row = index[s, c] if len(index) else -1 if begin == end else end - 1 if last else begin
        if not (row == -1 if begin == end else begin <= row < end):
            refuse(fault, s)
        elif first <= row < first + len(dx):
            dx[row - first, c] = dy[s, c]
        cell = next_cell(cell, dy.shape[1])
