"""What the engine hands to an operator's passes: the job as a whole, and one block of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from opcli.errors import InputError, Words
from opcli.host import Array, Shape, from_end
from opcli.ops.plan import Plan, Slot
from opcli.ops.specs import NOTHING
from opcli.ops.tensors import GRAD, Role

if TYPE_CHECKING:
    from opcli.kernels.launch import Launcher
    from opcli.kernels.tables import RowSums
    from opcli.kernels.targets import Targets

Device = TypeVar("Device", bound="Launcher")


class Job(NamedTuple):
    """A plan, with what the steps before the kernels found in one input."""

    plan: Plan
    lead: Shape
    """The leading axes of the tensors that go by rows."""
    rows: int
    sequences: int
    attrs: Mapping[str, Any]
    """The plan's attributes, and the derived ones."""
    found: Any = None
    table_rows: Mapping[str, Array] = NOTHING
    """For each table that is not held whole, the rows that it is cut down to, ascending."""

    def rows_held(self, table: str) -> int:
        if table in self.table_rows:
            return len(self.table_rows[table])
        return (self.plan.inputs.get(table) or self.plan.outputs[table + GRAD]).shape[0]

    def shape(self, slot: Slot) -> Shape:
        role = slot.tensor.role
        return (self.lead if role is Role.ROW else (self.sequences,) if role is Role.SEQUENCE else ()) + slot.shape

    def is_moved(self, slot: Slot) -> bool:
        return self.plan.class_axis is not None and slot.tensor.role is Role.ROW

    def is_scattered(self, slot: Slot) -> bool:
        """Whether the entries of a row are stored apart."""
        return self.is_moved(slot) and slot.width != 1

    def as_stored(self, slot: Slot, axes: Shape) -> Shape:
        """A tensor's shape, or a position in it, in the order of the stored axes."""
        return from_end(axes, self.plan.class_axis or 0) if self.is_moved(slot) else axes


class Slab(NamedTuple):
    first: int
    values: Any
    sums: Any
    """The same rows of the gradient, to be added to, or None."""


class Tiled:
    """What a block holds for a tensor whose role is TILED."""

    is_whole: bool
    """There is only one slab."""

    def slabs(self, summing: bool = False) -> Iterator[Slab]:
        raise NotImplementedError


class Block(dict[str, Any]):
    """Tensors by name, each as a matrix on the device: leading axes make the rows, and further ones the columns."""

    __slots__ = "continued", "offsets", "rows", "sequences", "targets", "unfinished"

    def __init__(self, rows: range, sequences: range = range(0), offsets: Any = None) -> None:
        self.rows = rows
        self.sequences = sequences
        """The first may have begun in an earlier block, and the last may go on in a later one."""
        self.offsets = offsets
        """The offsets of `sequences`, counted from the tensor's first row."""
        self.continued = False
        """The first sequence began in an earlier block."""
        self.unfinished = False
        """The last sequence goes on."""
        self.targets: Targets = None  # type: ignore[assignment]
        """Set for a loss, before its passes run."""

    def span(self, role: Role) -> range:
        return self.rows if role is Role.ROW else self.sequences if role is Role.SEQUENCE else range(0)

    def holding(self, tensors: Mapping[str, Any]) -> "Block":
        """The same rows, with other tensors."""
        other = Block(self.rows, self.sequences, self.offsets)
        other.continued = self.continued
        other.unfinished = self.unfinished
        other.targets = self.targets
        other.update(tensors)
        return other


def entry(job: Job, block: Block, name: str, row: int, column: int) -> str:
    """`in.h5: X[7, 3] is 1.5`, for an entry of a block."""
    slot = job.plan.inputs[name]
    first = block.span(slot.tensor.role).start
    if slot.tensor.target and slot.ahead:  # it has been shifted
        first += 1
    at = np.unravel_index((first + row) * slot.width + column, job.shape(slot))
    position = job.as_stored(slot, tuple(map(int, at)))
    return f"{slot.label}[{', '.join(map(str, position))}] is {block[name][row, column]!s}"


def refuse_first(job: Job, block: Block, name: str, bad: Array, *reason: Words) -> None:
    """Refuse the first entry of a block's tensor that `bad` marks, if there is one."""
    if bad.any():
        row, column = divmod(int(bad.argmax()), bad.shape[1])
        raise InputError(entry(job, block, name, row, column), *reason)


def counted(block: Block) -> Array:
    """For a loss's block on the host, the mask [N, 1] of the rows that count."""
    labels, ignored = block.targets
    return np.ones((len(block.rows), 1), bool) if labels is None else (labels != ignored).any(1, keepdims=True)


class Pass(Generic[Device]):
    """The kernels of one node. It is called with each block, in order.

    The block holds the main output, and of the others only those that are wanted.
    """

    takes_empty_sequences = False
    """It is called for a block that has sequences and no rows, too."""

    def __init__(self, job: Job, launcher: Device) -> None:
        self.job = job
        self.plan = job.plan
        self.launcher = launcher
        self.prepare()

    def prepare(self) -> None:
        """Set up what outlives a block."""

    def __call__(self, block: Block) -> None:
        raise NotImplementedError

    def row_sums(self, table: str, further: Sequence[Any] = ()) -> "RowSums":
        """Sums for the gradient of a table, with a row for each row that is held.

        For a sparse gradient whose rows are not known yet, a GPU finds them: see `FoundRowSums`.
        """
        job = self.job
        width = self.plan.inputs[table].width
        rows = job.rows_held(table)
        launcher: Any = self.launcher
        if launcher.module == "cpu":
            from opcli.kernels.row_sums import OwnedRowSums

            return OwnedRowSums(launcher, rows, width, self.plan.dtype, is_narrowed=table in job.table_rows)
        from opcli.kernels.gpu.row_sums import FoundRowSums, GroupedRowSums

        if table + GRAD in self.plan.sparse and table not in job.table_rows:
            return FoundRowSums(launcher, rows, width, self.plan.dtype, further)
        return GroupedRowSums(launcher, rows, width, self.plan.dtype)

    def finish(self) -> dict[str, Any]:
        """The outputs that no block holds, as matrices. A table's gradient has a row for each row that is held."""
        return {}


class Ones(Pass["Launcher"]):
    """Fill the gradient of the output with ones."""

    takes_empty_sequences = True

    def __call__(self, block: Block) -> None:
        gradient = block[self.plan.operator.incoming.name]
        self.launcher.write(gradient, np.ones(gradient.shape, gradient.dtype))
