"""What an operator's `infer` is given and returns, and the plan that the engine makes of it. None holds data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opcli.errors import InputError, MissingAttribute
from opcli.host import DType, Shape
from opcli.host.forks import cached_property

if TYPE_CHECKING:
    from opcli.ops.declare import Operator, Tensor

NOTHING: Mapping[str, Any] = {}
A_ROW_EACH_SEQUENCE = -1
"""In `picks`: as many entries as one row of each sequence holds."""


class Spec(NamedTuple):
    """An input, before any of it is read."""

    label: str
    shape: Shape
    dtype: DType


class Size(NamedTuple):
    value: int
    origin: str  # "the rows of X"


@dataclass(frozen=True)
class Specs:
    """All that is known of a job before it runs. `specs["K"]` is a size, and `"Bias" in specs` says if it is given."""

    operator: str
    grad: bool
    compat: bool
    attrs: Mapping[str, Any]
    inputs: Mapping[str, Spec]
    sizes: Mapping[str, Size]
    dtype: DType
    """The float type that is computed in."""

    def __contains__(self, name: str) -> bool:
        return name in self.inputs

    def __getitem__(self, symbol: str) -> int:
        return self.sizes[symbol].value

    def attribute(self, name: str, hint: str = "") -> Any:
        """An attribute that has no default."""
        if self.attrs[name] is None:
            flag = "--" + name.replace("_", "-")
            raise MissingAttribute(f"{self.operator} needs the attribute {name}. Give {flag}{hint}", name)
        return self.attrs[name]


def agreed(sizes: Mapping[str, Size], more: Mapping[str, Size]) -> dict[str, Size]:
    """Both sets of sizes, which must not contradict each other."""
    for symbol, size in more.items():
        if (known := sizes.get(symbol, size)).value != size.value:
            raise InputError(f"sizes disagree: {size.value} ({size.origin}) against {known.value} ({known.origin})")
    return {**more, **sizes}


class Survey(NamedTuple):
    sizes: Mapping[str, Size] = NOTHING
    found: Any = None
    """Work that the passes need not repeat. They get it as `job.found`."""


class Prelude(NamedTuple):
    """A pass over all blocks before the main one, for a row a sequence that no one block can give."""

    name: str
    """Of its class, in the module of the operator's passes."""
    reads: tuple[str, ...]
    writes: tuple["Tensor", ...]
    """The main pass reads the last of them."""


class Inferred(NamedTuple):
    sizes: Mapping[str, Size] = NOTHING
    attrs: Mapping[str, Any] = NOTHING
    """Attributes that follow from the tensors."""
    dtypes: Mapping[str, DType] = NOTHING
    """Types of outputs that their kind does not settle."""
    picks: Mapping[str, int] = NOTHING
    """Tensors of which only a few entries a row are read or written, and how many. Outputs start as zeros."""
    unread: Collection[str] = ()
    """Inputs that give only their shape and type, and derived attributes that are not needed."""
    omitted: Collection[str] = ()
    """Outputs that this job does not have."""
    scratch: int = 0
    """Bytes a row that the kernels need besides the tensors."""
    preludes: tuple[Prelude, ...] = ()


class Slot(NamedTuple):
    """A tensor of a plan."""

    tensor: "Tensor"
    label: str
    shape: Shape
    """Without the axes that count the rows or the sequences."""
    width: int
    """The columns of the matrix that kernels see."""
    dtype: DType
    """As kernels take it."""
    picks: int = 0


class Step(NamedTuple):
    """One pass over the blocks."""

    name: str
    reads: Mapping[str, Slot]
    writes: Mapping[str, Slot]


@dataclass(frozen=True)
class Plan:
    """It serves any number of rows and sequences, so `opcli.run()` can keep it. `plan["K"]` is a size."""

    name: str
    grad: bool
    compat: bool
    attrs: Mapping[str, Any]
    sizes: Mapping[str, Size]
    dtype: DType
    inputs: Mapping[str, Slot]
    axes: int
    """The leading axes that together count the rows."""
    levels: int
    """Of the LoD."""
    by_sequence: bool
    """Blocks come with offsets: the last level of the LoD, or else the last of the leading axes."""
    steps: tuple[Step, ...]
    """The preludes, and then the main pass."""
    sparse: str
    """The output that is row-sparse."""
    scratch: int
    derived: tuple[str, ...]
    """The attributes that each job brings itself."""

    def __contains__(self, name: str) -> bool:
        return name in self.inputs

    def __getitem__(self, symbol: str) -> int:
        return self.sizes[symbol].value

    @cached_property
    def outputs(self) -> Mapping[str, Slot]:
        return self.steps[-1].writes

    @cached_property
    def operator(self) -> "Operator":
        from opcli.ops import find

        return find(self.name)[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "operator"}
