"""What an operator's `infer` is given, and what it returns. Neither holds data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from opcli.errors import InputError, MissingAttribute, Option, Words
from opcli.host import Array, DType, Shape
from opcli.ops.tensors import Tensor

NOTHING: Mapping[str, Any] = {}
A_ROW_EACH_SEQUENCE = -1
"""In `picks`: as many entries as one row of each sequence holds."""
Merge: TypeAlias = Callable[[Any, Sequence[Mapping[str, Array]]], dict[str, Array]]
"""From the plan and the results of a sequence's consecutive pieces, those of the whole sequence."""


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
    """All that `infer` may know of a job. `specs["K"]` is a size, and `"Bias" in specs` says if it is given.

    The numbers of rows and sequences are not among the sizes, as one program serves any.
    """

    operator: str
    grad: bool
    compat: bool
    attrs: Mapping[str, Any]
    inputs: Mapping[str, Spec]
    sizes: Mapping[str, Size]
    dtype: DType
    """The float type that is computed in."""
    axes: int
    """The leading axes that together count the rows."""
    levels: int
    """The levels of the data's LoD."""
    has_rows: bool
    row_type: DType
    """int32, or int64 if a row's number needs it."""

    def __contains__(self, name: str) -> bool:
        return name in self.inputs

    def __getitem__(self, symbol: str) -> int:
        return self.sizes[symbol].value

    def attribute(self, name: str, example: object = None, *hint: Words) -> Any:
        """The value of an attribute that has no default. If it is missing, the refusal suggests `example`."""
        if self.attrs[name] is None:
            problem = f"{self.operator} needs the attribute {name}. Give "
            raise MissingAttribute(problem, Option(name, example), *hint, name=name)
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


class Node(NamedTuple):
    """A pass, with the tensors that it reads and writes."""

    name: str
    """The name of its class."""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    """A node that writes nothing prepares each block for the nodes after it."""
    module: str = ""
    """The module of its class, unless that is the operator's own for the device."""
    merge: Merge | None = None
    """Lets workers share a sequence, if the node writes a row for each."""


class Inferred(NamedTuple):
    """How one direction of a job runs."""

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
    added: Collection[str] = ()
    """Outputs that an attribute asks for, whichever are named."""
    on_request: Collection[str] = ()
    """Gradients that can be named, although their inputs are not given."""
    scratch: int = 0
    """Bytes a row that the kernels need besides the tensors."""
    most_rows: int = 2**62
    """The most rows of a file's block, where a row costs much work for its bytes."""
    by_sequence: bool = False
    """Blocks need their offsets, though the main output has no row for each sequence."""
    ahead: Collection[str] = ()
    """Inputs of which a block holds one more row, where there is one."""
    before: tuple[Node, ...] = ()
    after: tuple[Node, ...] = ()
    temporaries: tuple[Tensor, ...] = ()
    """Tensors that the nodes in `before` write for the main pass."""
    needs: tuple[str, ...] = ()
    """Forward results that the gradient reads. If they are not given, the forward pass runs first."""
    gives: tuple[str, ...] = ()
    """Forward results that the gradient's pass can write too, at little cost."""
    finds_rows: bool = False
    """On the CPU, the pass finds a sparse gradient's rows itself if the job is one block, and gives `FoundRows`."""
    checks_offsets: bool = False
    """The main pass checks the last level of the LoD, and the passes before it are safe with any."""
    merge: Merge | None = None
    """As for a `Node`, for the main pass."""
    is_likelihood: bool = True
    """A loss is minus the logarithm of its label's probability, so its mean gives a perplexity."""
    screen: Callable[[Any, Any], None] | None = None
    """From the job and its `IndexBlocks`, raises the refusals that depend on all the indices together."""
