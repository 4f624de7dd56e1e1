"""Row-sparse gradients in a comparison, where each equals its dense form."""

from typing import NamedTuple

import numpy as np

from opcli.checks.tolerance import Tolerance, Verdict, compare_tensors
from opcli.errors import InputError
from opcli.host import INT64, Array, arithmetic_dtype, distinct, is_float, memory, widened
from opcli.storage.container import Container
from opcli.storage.convert import convert
from opcli.storage.members import answering, only
from opcli.storage.source import PLAIN, Access, ArraySource, Source
from opcli.storage.spelling import sparse_names


class Operand(NamedTuple):
    values: Source
    rows: Array | None = None
    """The ascending rows of a row-sparse tensor, or None."""
    height: int | None = None


class Spread(Source):
    """`values` at the ascending `rows` of a tensor of zeros."""

    def __init__(self, values: Source, rows: Array, height: int) -> None:
        super().__init__(values.label, (height, *values.shape[1:]), values.dtype)
        self._values = values
        self._rows = rows

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        dense = np.zeros((stop - start, *self.shape[1:]), self.dtype)
        begin, end = np.searchsorted(self._rows, [start, stop]).tolist()
        dense[self._rows[begin:end] - start] = self._values.read(begin, end, access)
        return dense

    def verify(self) -> None:
        self._values.verify()


def _integers(source: Source) -> Array:
    return convert(source.whole().reshape(-1, 1), INT64, source.label, (source.rows * source.width,)).ravel()


def parts_of(container: Container, name: str) -> list[str]:
    """The members that make a gradient row-sparse: its rows, and perhaps its height."""
    if not name.lower().endswith("grad"):
        return []
    rows, height = (only(container, part, answering(container, [part])) for part in sparse_names(name))
    return [part.name for part in (rows, height) if part] if rows else []


def _added_up(values: Source, rows: Array) -> tuple[Source, Array]:
    """Paddle lets rows repeat. They add up in float64, and the sums are then rounded once."""
    rows, inverse = np.unique(rows, return_inverse=True)
    memory.require(16 * len(rows) * values.width, f"adding up the repeated rows of {values.label}")
    sums = np.zeros((len(rows), *values.shape[1:]), "f8" if is_float(values.dtype) else "i8")
    step = 1 + (1 << 20) // max(values.width, 1)
    for start in range(0, values.rows, step):
        part = widened(values.read(start, min(start + step, values.rows)))
        np.add.at(sums, inverse[start : start + step], part.astype(sums.dtype))
    values.verify()
    with np.errstate(over="ignore"):
        sums = sums.astype(arithmetic_dtype(values.dtype.name)) if is_float(values.dtype) else sums
    return ArraySource(values.label, sums), rows


def operand(container: Container, name: str) -> Operand:
    values = container.tensor(name)
    if values.sparse:
        rows = _integers(values.sparse.rows)
        heights = [values.sparse.height]
    elif parts := [_integers(container.tensor(part)) for part in parts_of(container, name)]:
        rows = parts[0]
        heights = parts[1].tolist() if parts[1:] else [None]
    else:
        return Operand(values, None, values.rows)
    if len(rows) != values.rows or rows.min(initial=0) < 0 or len(heights) != 1:
        raise InputError(f"{values.label} has {values.rows} rows, and its @ROWS and @HEIGHT do not describe them")
    return Operand(*(_added_up(values, rows) if (np.diff(rows) <= 0).any() else (values, rows)), heights[0])


def compare_operands(name: str, actual: Operand, expected: Operand, tolerance: Tolerance) -> Verdict:
    sparse = [each.rows for each in (actual, expected) if each.rows is not None]
    if not sparse:
        return compare_tensors(name, actual.values, expected.values, tolerance)
    least = max(int(rows.max(initial=-1)) for rows in sparse) + 1
    height = next((each.height for each in (expected, actual) if each.height is not None), least)
    shape = (height, *expected.values.shape[1:])
    if actual.height not in (None, height) or least > height:
        return Verdict(name, shape, f"it has {max(actual.height or 0, least)} rows in full, and {height} are expected")
    # Two sparse tensors are compared on the rows that either has: the table itself may be enormous.
    union = distinct(np.concatenate(sparse)) if len(sparse) == 2 else None

    def spread(values: Source, rows: Array | None) -> Source:
        if rows is None:
            return values
        return (
            Spread(values, rows, height) if union is None else Spread(values, np.searchsorted(union, rows), len(union))
        )

    tolerance = tolerance._replace(each=tolerance.each and spread(tolerance.each, expected.rows))
    verdict = compare_tensors(
        name, spread(*actual[:2]), spread(*expected[:2]), tolerance, int if union is None else union.item
    )
    verdict.shape = shape
    return verdict
