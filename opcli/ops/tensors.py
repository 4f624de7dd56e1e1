"""How an operator declares a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

GRAD = "@GRAD"


class Role(Enum):
    """How a tensor is read and written."""

    ROW = "by rows"
    SEQUENCE = "a row for each sequence"
    TABLE = "held whole, or only its rows in use"
    TILED = "in slabs of rows, again for each block"
    WHOLE = "held whole"


class Kind(Enum):
    FLOAT = "float"
    INDEX = "int64"
    INTEGER = "integer"  # as an output, in the type that `infer` gives it
    MASK = "0 or 1"


class Aliases(NamedTuple):
    """The other names under which a tensor is read."""

    also: tuple[str, ...] = ()
    otherwise: tuple[str, ...] = ()
    """Names that count only when neither its own nor one of `also` is there."""


class Bounds(NamedTuple):
    """The range of an index."""

    below: str = ""
    """The size symbol that bounds it: its values lie in [0, size)."""
    padded: bool = False
    """Negative values are allowed too."""
    exempt: str = ""
    """The attribute whose value is exempt from the range check, such as ignore_index."""


class Table(NamedTuple):
    """How a tensor of the role TABLE is read. Those of the role TILED that share a first symbol share their slabs."""

    gathered_by: Callable[[Any, Any], Any] | None = None
    """From the job and a block of its indices, the rows that the block uses. Negative ones are passed over.

    Tables with the same function are cut down to the same rows. Without one, a table is always held whole.
    """
    sparse: bool = False
    """The attribute SPARSE makes its gradient row-sparse."""
    sharded: bool = False
    """It may lie in the shards that the PREFETCH attributes name."""


class Numerics(NamedTuple):
    """What a tensor's values mean, as far as conversions and the checks must know."""

    positive: bool = False
    """The operator is singular at 0, so finite differences must step in proportion to the value."""
    cancels: bool = True
    """A port may compute a small value as the difference of large ones. If not, it must keep its digits."""
    is_log: bool = False
    """The values are logarithms of rounded numbers, so however small one is, it may be off by a rounding of 1.

    In an input they are the classes' scores, and −inf masks a class.
    """
    saturates: bool = True
    """With this input at 0, the results have their ordinary size. If not, they may be far larger."""
    is_ranked: bool = False
    """The integers follow from the order of rounded numbers, so a near tie may go either way."""
    counts: bool = False
    """The values are counts, so uint16 cannot be bfloat16 in disguise."""
    masked: bool = False
    """−1e20 is an ordinary value."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: str
    """Size symbols, such as "N K". Equal symbols must have equal sizes; "..." is any further axes; "*" any shape."""
    help: str
    kind: Kind = Kind.FLOAT
    role: Role = Role.ROW
    optional: bool = False
    """An input that may be missing, or an output that not every job has."""
    on_request: bool = False
    """An output that is computed only when it is named."""
    grad: bool = False
    """The input has a gradient."""
    lod: slice | None = None
    """On an input, that its LoD is read. On an output, the levels that it takes over."""
    target: bool = False
    """The input says what a row should predict, so `shift` takes it from the next row."""
    affects_result: bool = False
    """The input would change the result of any job, so an operator that does not read it refuses it."""
    like_labels: bool = False
    """Under compat, the output has no last axis of 1 where the labels have none."""
    bias_of: str = ""
    """The table that it is the bias of, and beside which it must not be left behind."""
    aliases: Aliases = Aliases()
    bounds: Bounds = Bounds()
    table: Table = Table()
    numerics: Numerics = Numerics()

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.name, *self.aliases.also, *self.aliases.otherwise

    def gradient(self) -> "Tensor":
        text = f"the gradient of {self.name}"
        numerics = self.numerics._replace(is_log=False)
        return replace(self, name=self.name + GRAD, help=text, aliases=Aliases(), numerics=numerics)


MASK = Tensor(
    "Mask",
    "N 1",
    "0 for a row that is padding",
    Kind.MASK,
    optional=True,
    affects_result=True,
    aliases=Aliases(("attention_mask",)),
)
