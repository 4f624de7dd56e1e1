"""What the engine hands to an operator's passes: the job as a whole, and one block of it."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, Shape
from opcli.ops.declare import Role
from opcli.ops.plan import Plan, Slot

if TYPE_CHECKING:
    from opcli.kernels.launch import Launcher
    from opcli.kernels.targets import Targets

Device = TypeVar("Device", bound="Launcher")


class Job(NamedTuple):
    """A plan, with what the steps before the kernels found in one input."""

    plan: Plan
    lead: Shape
    """The leading axes of the tensors that go by rows."""
    sequences: int
    attrs: Mapping[str, Any]
    """The plan's, and the derived ones."""
    table_rows: Array | None = None
    """The rows that the tables are cut down to, ascending, unless they are held whole."""
    found: Any = None

    @property
    def rows(self) -> int:
        return math.prod(self.lead)

    def rows_held(self, height: int) -> int:
        return height if self.table_rows is None else len(self.table_rows)

    def shape(self, slot: Slot) -> Shape:
        role = slot.tensor.role
        return (self.lead if role is Role.ROW else (self.sequences,) if role is Role.SEQUENCE else ()) + slot.shape


class Slab(NamedTuple):
    first: int
    values: Any
    sums: Any
    """The same rows of the gradient, to be added to, or None."""


class Tiled(Protocol):
    """What a block holds for a tensor whose role is TILED."""

    is_whole: bool
    """There is only one slab."""

    def slabs(self, summing: bool = False) -> Iterator[Slab]: ...


class Block(dict[str, Any]):
    """Tensors by name, each as a matrix on the device: leading axes make the rows, and further ones the columns."""

    rows: range
    sequences = range(0)
    """The first may have begun in an earlier block, and the last may go on in a later one."""
    offsets: Any = None
    """Of `sequences`, counted from the tensor's first row."""
    continued = False
    """The first sequence began in an earlier block."""
    unfinished = False
    """The last sequence goes on."""
    targets: "Targets"
    """For a loss."""

    def span(self, role: Role) -> range:
        return self.rows if role is Role.ROW else self.sequences if role is Role.SEQUENCE else range(0)

    def holding(self, tensors: Mapping[str, Any]) -> "Block":
        """The same rows, with other tensors."""
        other = Block(tensors)
        vars(other).update(vars(self))
        return other


def entry(job: Job, block: Block, name: str, row: int, column: int) -> str:
    """`in.h5: X[7, 3] is 1.5`, for an entry of a block."""
    slot = job.plan.inputs[name]
    first = block.span(slot.tensor.role).start + bool(slot.tensor.target and job.attrs.get("shift"))
    position = np.unravel_index((first + row) * slot.width + column, job.shape(slot))
    return f"{slot.label}[{', '.join(map(str, position))}] is {block[name][row, column]!s}"


def refuse_first(job: Job, block: Block, name: str, bad: Array, reason: str) -> None:
    """Refuse the first entry of a block's tensor that `bad` marks, if there is one."""
    if bad.any():
        row, column = divmod(int(bad.argmax()), bad.shape[1])
        raise InputError(f"{entry(job, block, name, row, column)}{reason}")


def counted(block: Block) -> Array:
    """For a loss's block on the host, the mask [N, 1] of the rows that count."""
    labels, ignored = block.targets
    return np.ones((len(block.rows), 1), bool) if labels is None else (labels != ignored).any(1, keepdims=True)


class Pass(Generic[Device]):
    """An operator's kernels for one direction. It is called with each block, in order."""

    def __init__(self, job: Job, launcher: Device) -> None:
        self.job, self.plan, self.launcher = job, job.plan, launcher
        self.prepare()

    def prepare(self) -> None:
        """Set up what outlives a block."""

    def __call__(self, block: Block) -> None:
        raise NotImplementedError

    def finish(self) -> dict[str, Any]:
        """The outputs that no block holds, as matrices. A table's gradient has a row for each row that is held."""
        return {}
