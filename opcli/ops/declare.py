"""The words in which an operator is declared. Flags, help, validation and blocks all follow from them."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opcli.host import Array
    from opcli.ops.job import Block, Job

GRAD = "@GRAD"


class Role(Enum):
    """How a tensor is cut into blocks."""

    ROW = "sliced by row"
    SEQUENCE = "one row a sequence"
    TABLE = "held whole, or only the rows in use; its gradient is summed over blocks"
    WHOLE = "held whole"


class Kind(Enum):
    FLOAT = "float"  # in the job's float type
    INDEX = "int64"
    INTEGER = "integer"  # int32 stays int32, and other types become int64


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
    below: str = ""
    """The size that bounds its values: they lie in [0, size), or below 0 too if it is `padded`."""
    padded: bool = False
    grad: bool = False
    """It has a gradient."""
    positive: bool = False
    """The operator is singular at 0, so finite differences must step in proportion to the value."""
    sharded: bool = False
    """It may lie in the shards that the PREFETCH attributes name."""
    lod: slice | None = None
    """On an input, that its LoD is read. On an output, the levels that it takes over."""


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

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


SPARSE = Attribute("is_sparse", bool, False, "Give W@GRAD row-sparse: the rows in use alone.")
# A data file must never make opcli open a URL, so these are not read from files.
PREFETCH = (
    Attribute("epmap", list, None, "Files or URLs that hold consecutive row ranges of W.", from_files=False),
    Attribute("table_names", list, None, "The dataset in each shard.  [default: W]", from_files=False),
    Attribute("height_sections", list, None, "The rows in each shard, to be checked.", from_files=False),
    Attribute("remote_prefetch", bool, None, "Fetch W from its shards. Implied by --epmap.", from_files=False),
)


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
    """The output that is a loss for each row."""
    sparse: str = ""
    """The table whose gradient can be row-sparse."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """Names that are read instead, all together, when the first of these inputs is missing."""
    choose: Callable[["Job"], None] = lambda job: None
    """Decides, before shapes are checked, which optional inputs are needed and which are not used."""
    plan: Callable[["Job"], None] = lambda job: None
    """Checks sizes and attributes against each other, and fixes the sizes that no input gives."""
    table_rows: Callable[["Job", "Block"], "Array"] | None = None
    """The rows of the tables that a block uses, from its indices alone."""
    explain: Callable[["Job", "Block", int], None] = lambda job, block, item: None
    """Raises the refusal for an item that a kernel turned down, where `below` does not cover it."""

    def module(self, name: str) -> ModuleType:
        """One of `cpu`, `cuda`, `reference`, `cases` and `bench` in the operator's folder."""
        return importlib.import_module(self._path(name))

    def has_module(self, name: str) -> bool:
        return self._path(name) in sys.modules or importlib.util.find_spec(self._path(name)) is not None

    def _path(self, name: str) -> str:
        return f"opcli.ops.{self.name.replace('-', '_')}.{name}"

    @cached_property
    def incoming(self) -> Tensor:
        output = next(tensor for tensor in self.outputs if tensor.name == self.differentiated)
        return replace(output, name=output.name + GRAD, help=f"the gradient of {output.name}", lod=None)

    @cached_property
    def gradients(self) -> tuple[Tensor, ...]:
        return tuple(
            replace(tensor, name=tensor.name + GRAD, help=f"the gradient of {tensor.name}", also=())
            for tensor in self.inputs
            if tensor.grad
        )

    def reads(self, grad: bool) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.stored, self.incoming) if grad else self.inputs

    def writes(self, grad: bool) -> tuple[Tensor, ...]:
        return self.gradients if grad else self.outputs
