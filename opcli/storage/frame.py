"""How results, and what is carried along from the input, become the columns of a table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opcli.storage.container import Values
from opcli.storage.offsets import Sequences


class Place(NamedTuple):
    """What a column has a value for: each row of the job, each sequence, or each group of either."""

    is_by_row: bool
    groups: Sequence[Sequences] = ()
    """The levels that lead from the rows or sequences to its values, innermost first."""


class Frame(NamedTuple):
    rows: int
    sequences: Sequences | None
    """If given, the table has a row for each of these, and what goes by rows is a list in it."""
    results: Mapping[str, Place]
    carried: Mapping[str, tuple[Place, Values | None]]
    """Without values, a column holds the numbers of its groups."""
