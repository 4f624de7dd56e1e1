"""The words in which an operator is declared. Flags, help, validation and blocks all follow from them."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opcli.host.forks import cached_property
from opcli.ops.plan import Inferred, Specs, Survey

if TYPE_CHECKING:
    from opcli.host import Array
    from opcli.ops.job import Block, Job

GRAD = "@GRAD"


class Role(Enum):
    """How a tensor is read and written. `Inferred.picks` marks the rows of which only a few entries are."""

    ROW = "by rows"
    SEQUENCE = "a row for each sequence"
    TABLE = "gathered rows: held whole, or only the rows in use"
    TILED = "in slabs of rows, again for each block"
    WHOLE = "held whole"


class Kind(Enum):
    FLOAT = "float"
    INDEX = "int64"
    INTEGER = "integer"  # as an output, in the type that `infer` gives it
    MASK = "0 or 1"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: str
    """Axes such as "N K". Equal symbols must have equal sizes; "..." is any further axes; "*" any shape."""
    help: str
    kind: Kind = Kind.FLOAT
    role: Role = Role.ROW
    optional: bool = False
    also: tuple[str, ...] = ()
    """Other names that it is read under."""
    otherwise: tuple[str, ...] = ()
    """Names that it is read under when none of those is there."""
    below: str = ""
    """The size that bounds its values: they lie in [0, size), or below 0 too if it is `padded`."""
    padded: bool = False
    spared: str = ""
    """The attribute that names a value which need not lie within them."""
    grad: bool = False
    """It has a gradient."""
    positive: bool = False
    """The operator is singular at 0, so finite differences must step in proportion to the value."""
    sharded: bool = False
    """It may lie in the shards that the PREFETCH attributes name."""
    lod: slice | None = None
    """On an input, that its LoD is read. On an output, the levels that it takes over."""
    target: bool = False
    """It says what a row should predict, so `shift` takes it from the next row."""
    decisive: bool = False
    """It changes the result of any job that it lies beside. An operator that does not read it refuses it."""
    bias_of: str = ""
    """The table that it is the bias of, and beside which it must not be left behind."""
    cancels: bool = True
    """A port may compute a small value as the difference of large ones. If not, it must keep its digits."""
    is_log: bool = False
    """It holds the logarithm of a rounded number, so however small it is, it may be off by a rounding of 1."""
    counts: bool = False
    """Its values are counts, so uint16 cannot be bfloat16 in disguise."""
    masked: bool = False
    """−1e20 is an ordinary value of it."""


@dataclass(frozen=True)
class Attribute:
    name: str
    type: type
    default: Any
    help: str
    choices: Mapping[str, str] = field(default_factory=dict)
    """Each spelling in upper case, and the value that it stands for."""
    least: float = -math.inf
    required: bool = False
    """Always, and not only with certain tensors."""
    from_files: bool = True
    decisive: bool = False
    """As for a tensor, unless it has its default value."""
    derive: Callable[["Array"], Any] | None = None
    """Its value when none is given, from the first labels that count. Such an attribute is no part of a plan."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


SPARSE = Attribute("is_sparse", bool, False, "Give W@GRAD row-sparse: the rows in use alone.")
# A data file must never make opcli open a URL, so these are not read from files.
PREFETCH = EPMAP, TABLE_NAMES, HEIGHT_SECTIONS, REMOTE_PREFETCH = (
    Attribute("epmap", list, None, "Files or URLs that hold consecutive row ranges of W.", from_files=False),
    Attribute("table_names", list, None, "The dataset in each shard.  [default: W]", from_files=False),
    Attribute("height_sections", list, None, "The rows in each shard, to be checked.", from_files=False),
    Attribute("remote_prefetch", bool, None, "Fetch W from its shards. Implied by --epmap.", from_files=False),
)
MASK = Tensor(
    "Mask", "N 1", "0 for a row that is padding", Kind.MASK, optional=True, also=("attention_mask",), decisive=True
)

Changes = Mapping[str, Tensor | None]


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    summary: str
    formula: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: tuple[Attribute, ...] = ()
    aliases: tuple[str, ...] = ()
    stored: tuple[Tensor, ...] = ()
    """Forward results that the gradient reads, if they are there."""
    differentiated: str = ""
    """The output whose gradient comes in."""
    loss: str = ""
    """The output that is a loss for each row. See `ops/losses.py`."""
    label: str = ""
    """The input that holds each row's true classes."""
    sparse: str = ""
    """The table whose gradient can be row-sparse."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """Names that are read instead, all together, when the first of these inputs is missing."""
    instead: str = ""
    """The operator to name when this one is given padding."""
    select: Callable[[frozenset[str], Mapping[str, Any], frozenset[str]], Changes] = lambda names, attrs, given: {}
    """From the names that are there, the attributes and which of them were given: declarations that change, or None
    for a tensor that is not used."""
    survey: Callable[[Specs, Callable[[str], "Array"]], Survey] = lambda specs, read: Survey()
    """The step before `infer`, for sizes that only the data can give."""
    infer: Callable[[Specs], Inferred] = lambda specs: Inferred()
    """Checks sizes and attributes against each other, and says how the job runs. It must be a pure function."""
    table_rows: Callable[["Job", "Block"], "Array"] | None = None
    """The rows of the tables that a block uses, from its indices alone. Negative ones are passed over."""
    explain: Callable[["Job", "Block", int], None] = lambda job, block, item: None
    """Raises the refusal for an item that a kernel turned down, where `below` does not cover it."""

    def module(self, name: str) -> ModuleType:
        """One of `reference`, `cases` and `bench` in the operator's folder."""
        return importlib.import_module(f"opcli.ops.{self.name.replace('-', '_')}.{name}")

    @cache  # noqa: B019 (operators live as long as the process)
    def passes(self, device: str) -> ModuleType | None:
        """The folder's module for `cpu` or `cuda`, or else `portable`, which serves both."""
        folder = f"opcli.ops.{self.name.replace('-', '_')}"
        return next(
            (self.module(name) for name in (device, "portable") if importlib.util.find_spec(f"{folder}.{name}")), None
        )

    @cached_property
    def pools(self) -> bool:
        """Its result has a row for each sequence."""
        return self.outputs[0].role is Role.SEQUENCE

    @cached_property
    def incoming(self) -> Tensor:
        output = next(tensor for tensor in self.outputs if tensor.name == self.differentiated)
        return replace(output, name=output.name + GRAD, help=f"the gradient of {output.name}", lod=None)

    @cached_property
    def gradients(self) -> tuple[Tensor, ...]:
        return tuple(
            replace(tensor, name=tensor.name + GRAD, help=f"the gradient of {tensor.name}", also=(), otherwise=())
            for tensor in self.inputs
            if tensor.grad
        )

    def reads(self, grad: bool) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.stored, self.incoming) if grad else self.inputs

    def writes(self, grad: bool) -> tuple[Tensor, ...]:
        return self.gradients if grad else self.outputs


def required(*tensors: Tensor) -> dict[str, Tensor | None]:
    return {tensor.name: replace(tensor, optional=False) for tensor in tensors}


def optional(*tensors: Tensor) -> dict[str, Tensor | None]:
    return {tensor.name: replace(tensor, optional=True) for tensor in tensors}
