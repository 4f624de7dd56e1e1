"""What the engine hands to an operator: the job as a whole, and one block of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from opcli.errors import InputError, MissingAttribute
from opcli.host import Array, DType, Shape
from opcli.host.clock import Clock
from opcli.ops.declare import Operator

Launcher = TypeVar("Launcher")
T = TypeVar("T")


class Given(Protocol):
    """An input, before any of it is read."""

    label: str
    shape: Shape
    dtype: DType


class Size(NamedTuple):
    value: int
    origin: str  # "the rows of X"


@dataclass
class Job:
    operator: Operator
    grad: bool
    compat: bool
    label: str
    attrs: dict[str, Any]
    defaulted: set[str]
    """The attributes that nobody gave."""
    present: set[str] = field(default_factory=set)
    given: dict[str, Given] = field(default_factory=dict)
    read: Callable[[str], Array] = NotImplemented
    """A whole input, converted, for `plan`."""
    dtype: DType = field(default_factory=lambda: np.dtype("f4"))
    sizes: dict[str, Size] = field(default_factory=dict)
    rest: Shape | None = None
    """The axes that "..." stands for."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    needed: set[str] = field(default_factory=set)
    """The inputs that must be there."""
    unread: set[str] = field(default_factory=set)
    """Inputs that give only their shape and type."""
    picks: dict[str, float] = field(default_factory=dict)
    """Tensors of which only a few entries a row are read or written, and how many. Outputs start as zeros."""
    omitted: set[str] = field(default_factory=set)
    """Outputs that this job does not have."""
    dtypes: dict[str, DType] = field(default_factory=dict)
    """Types of outputs that their kind does not settle."""
    constants: dict[str, Array] = field(default_factory=dict)
    """Outputs that need no kernel."""
    recomputed: str = ""
    """A stored result that is missing, and that a forward pass must supply first."""
    scratch: int = 0
    """Bytes a row that the kernels need besides the tensors."""
    sparse: bool = False
    clock: Clock = field(default_factory=Clock)
    table_rows: Array | None = None
    """The rows that the tables are cut down to, ascending, unless they are held whole."""
    _memo: dict[str, Any] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.present

    def __getitem__(self, symbol: str) -> int:
        return self.sizes[symbol].value

    def drop(self, *names: str) -> None:
        self.present.difference_update(names)
        self.needed.difference_update(names)

    def fix(self, symbol: str, value: int, origin: str) -> None:
        """Give a size its value, which must agree with what is known of it."""
        known = self.sizes.setdefault(symbol, Size(int(value), origin))
        if known.value != value:
            raise self.refusal(f"sizes disagree: {value} ({origin}) against {known.value} ({known.origin})")

    def attribute(self, name: str, mend: str = "") -> Any:
        """An attribute that has no default."""
        if self.attrs[name] is None:
            flag = "--" + name.replace("_", "-")
            raise MissingAttribute(
                self.refusal(f"{self.operator.name} needs the attribute {name}. Give {flag}{mend}"), name
            )
        return self.attrs[name]

    def rows_held(self, symbol: str) -> int:
        """Of the tables, whose height is `symbol`."""
        return self[symbol] if self.table_rows is None else len(self.table_rows)

    def once(self, key: str, make: Callable[[], T]) -> T:
        """Work that the hooks and the kernels share."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def refusal(self, text: str) -> InputError:
        return InputError(f"{self.label}: {text}" if self.label else text)


@dataclass
class Block:
    """Every tensor as a matrix: further axes are flattened into the columns, and inputs are read-only."""

    rows: range
    sequences: range = range(0)
    """The first may have begun in an earlier block, and the last may go on in a later one."""
    offsets: Any = None
    """Of `sequences`, counted from the tensor's first row."""
    tensors: dict[str, Any] = field(default_factory=dict)
    starts: dict[str, int] = field(default_factory=dict)
    """The number of each tensor's first row."""
    continued: bool = False
    """The first sequence began in an earlier block."""
    unfinished: bool = False
    """The last sequence goes on."""

    def __getitem__(self, name: str) -> Any:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors


def entry(job: Job, block: Block, name: str, row: int, column: int) -> str:
    """`in.h5: X[7, 3] is 1.5`, for an entry of a block."""
    shape = job.shapes[name]
    position = (block.starts.get(name, 0) + row, *np.unravel_index(column, shape[1:]))[: len(shape)]
    return f"{job.given[name].label}[{', '.join(map(str, position))}] is {block[name][row, column]!s}"


def refuse_first(job: Job, block: Block, name: str, bad: Array, reason: str) -> None:
    """Refuse the first entry of a block's tensor that `bad` marks, if there is one."""
    if bad.any():
        row, column = divmod(int(bad.argmax()), bad.shape[1])
        raise InputError(f"{entry(job, block, name, row, column)}{reason}")


class Pass(Generic[Launcher]):
    """An operator's kernels for one direction on one device. It is called with each block, in order."""

    def __init__(self, job: Job, launcher: Launcher) -> None:
        self.job, self.on = job, launcher
        self.prepare()

    def prepare(self) -> None:
        """Set up what outlives a block."""

    def __call__(self, block: Block) -> None:
        raise NotImplementedError

    def finish(self) -> dict[str, Any]:
        """The gradients of the tables, with a row for each row that is held."""
        return {}


def nothing(dtype: Any, columns: int = 0) -> Array:
    """A matrix of no rows, which kernels take in place of an input that is absent."""
    empty = np.empty((0, columns), dtype)
    empty.flags.writeable = False
    return empty
