"""The plan that an operator's passes see. It holds no data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opcli.host import DType, Shape
from opcli.host.forks import cached_property
from opcli.ops import find
from opcli.ops.declare import Operator
from opcli.ops.specs import Size
from opcli.ops.tensors import Tensor


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor of a plan."""

    tensor: Tensor
    label: str
    shape: Shape
    """Its shape without the axes that count the rows or the sequences."""
    width: int
    """The columns of the matrix that kernels see."""
    dtype: DType
    """The type in which kernels take it."""
    picks: int = 0
    ahead: bool = False


class _Kept(dict[Callable[["Plan"], Any], Any]):
    def __init__(self, plan: "Plan") -> None:
        self._plan = plan

    def __missing__(self, function: Callable[["Plan"], Any]) -> Any:
        return self.setdefault(function, function(self._plan))


@dataclass(frozen=True)
class Plan:
    """What passes know of a program. It serves any number of rows and sequences. `plan["K"]` is a size."""

    name: str
    grad: bool
    compat: bool
    attrs: Mapping[str, Any]
    sizes: Mapping[str, Size]
    dtype: DType
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]
    """The results that are wanted."""
    axes: int
    """The leading axes that together count the rows."""
    levels: int
    """The levels of the data's LoD."""
    class_axis: int | None
    """Where the last axis of each tensor by rows lies as it is stored, unless it is last there too."""
    finds_rows: bool
    sparse: frozenset[str]
    """The outputs that are row-sparse."""

    def __contains__(self, name: str) -> bool:
        return name in self.inputs

    def __getitem__(self, symbol: str) -> int:
        return self.sizes[symbol].value

    @cached_property
    def operator(self) -> Operator:
        return find(self.name)[0]

    @cached_property
    def kept(self) -> _Kept:
        """`plan.kept[function]` is `function(plan)`, worked out once. Passes keep their constants here."""
        return _Kept(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}
