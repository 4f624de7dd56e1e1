"""Row-sparse gradients in a comparison, where each equals its dense form."""

from dataclasses import dataclass

import numpy as np

from opcli.checks.tolerance import Verdict, compare_tensors
from opcli.engine.convert import INT64, convert
from opcli.engine.names import answering, only
from opcli.errors import InputError
from opcli.host import Array, distinct
from opcli.storage.source import ArraySource, Container, Source

PARTS = "@ROWS", "@HEIGHT"


@dataclass
class Operand:
    values: Source
    rows: Array | None = None
    """Ascending, if it is row-sparse."""
    height: int | None = None


class Spread(Source):
    """`values` at the ascending `rows` of a tensor of zeros."""

    def __init__(self, values: Source, rows: Array, height: int) -> None:
        super().__init__(values.label, (height, *values.shape[1:]), values.dtype)
        self._values, self._rows = values, rows

    def read(self, start: int, stop: int) -> Array:
        dense = np.zeros((stop - start, *self.shape[1:]), self.dtype)
        begin, end = np.searchsorted(self._rows, [start, stop]).tolist()
        dense[self._rows[begin:end] - start] = self._values.read(begin, end)
        return dense

    def verify(self) -> None:
        self._values.verify()


def _integers(container: Container, name: str) -> Array | None:
    if member := only(container, name, answering(container, [name])):
        source = member.source
        return convert(source.whole().reshape(-1, 1), INT64, source.label, (source.rows * source.width,)).ravel()
    return None


def operand(container: Container, name: str) -> Operand:
    values = container.tensor(name)
    rows = _integers(container, name + PARTS[0]) if name.lower().endswith("grad") else None
    if rows is None:
        return Operand(values, None, values.rows)
    height = _integers(container, name + PARTS[1])
    if len(rows) != values.rows or rows.min(initial=0) < 0 or (height is not None and len(height) != 1):
        raise InputError(f"{values.label} has {values.rows} rows, and its @ROWS and @HEIGHT do not describe them")
    if (np.diff(rows) <= 0).any():  # Paddle lets rows repeat, and they then add up
        rows, inverse = np.unique(rows, return_inverse=True)
        merged = np.zeros((len(rows), *values.shape[1:]), values.dtype)
        np.add.at(merged, inverse, values.whole())
        values = ArraySource(values.label, merged)
    return Operand(values, rows, None if height is None else int(height[0]))


def compare_operands(name: str, actual: Operand, expected: Operand, rtol: float | None, atol: float | None) -> Verdict:
    sparse = [each.rows for each in (actual, expected) if each.rows is not None]
    if not sparse:
        return compare_tensors(name, actual.values, expected.values, rtol, atol)
    least = max(int(rows.max(initial=-1)) for rows in sparse) + 1
    height = next((each.height for each in (expected, actual) if each.height is not None), least)
    shape = (height, *expected.values.shape[1:])
    if actual.height not in (None, height) or least > height:
        return Verdict(name, shape, f"it has {max(actual.height or 0, least)} rows in full, and {height} are expected")
    # Two sparse tensors are compared on the rows that either has: the table itself may be enormous.
    union = distinct(np.concatenate(sparse)) if len(sparse) == 2 else None

    def spread(each: Operand) -> Source:
        if each.rows is None:
            return each.values
        if union is None:
            return Spread(each.values, each.rows, height)
        return Spread(each.values, np.searchsorted(union, each.rows), len(union))

    renumber = int if union is None else union.item
    verdict = compare_tensors(name, spread(actual), spread(expected), rtol, atol, expected.values, renumber)
    verdict.shape = shape
    return verdict
