"""What the user asked for, apart from the input and the output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opcli import ops
from opcli.errors import InputError, Option
from opcli.host.threads import MAX_THREADS, usable_cores
from opcli.ops.declare import Operator

DEFAULT_MEMORY = 128 << 20


@dataclass(frozen=True)
class Request:
    """Plain data, so that it can travel to a worker."""

    name: str
    grad: bool = False
    grad_ones: bool = False
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that the user gave."""
    outputs: tuple[str, ...] | None = None
    also: tuple[str, ...] = ()
    """Results besides `outputs` or, without those, besides the forward pass's usual ones."""
    bindings: tuple[str, ...] = ()
    """NAME=SOURCE"""
    supplements: tuple[str, ...] = ()
    model: str | None = None
    """A folder of transformers or sentence-transformers."""
    target_model: str | None = None
    ignore: tuple[str, ...] = ()
    device: str = "cpu"
    threads: int | None = None
    memory: int = DEFAULT_MEMORY
    compat: str | None = None
    force: bool = False
    carry: tuple[str, ...] = ()
    """What is copied from the input into an output that is a table."""
    output_format: str | None = None
    """The extension of an output whose name is not given."""
    uint16: str | None = None
    """What uint16 data stands for: bfloat16 or integer."""
    narrows: bool = False
    """A gradient has its input's 16-bit type, unless it is summed in slabs."""
    always_packed: bool = False
    """Position ids give a LoD even if they never fall back, so no value decides which results there are."""

    def __post_init__(self) -> None:
        operator, grad = ops.find(self.name)
        object.__setattr__(self, "name", operator.name)
        object.__setattr__(self, "grad", bool(self.grad or grad or self.grad_ones))
        if self.grad and not operator.differentiated:
            raise InputError(f"{operator.name} has no gradient")
        if self.outputs is not None:
            object.__setattr__(self, "outputs", operator.results_named(self.outputs, self.grad))
        if self.compat not in (None, "paddle"):
            raise InputError(f"compat is {self.compat!r}, but the only mode is 'paddle'")
        if self.uint16 not in (None, "bfloat16", "integer"):
            raise InputError(f"uint16 is {self.uint16!r}, but it must be 'bfloat16' or 'integer'")
        if self.threads is not None and self.threads not in range(1, MAX_THREADS + 1):
            raise InputError(f"threads is {self.threads!r}, but it must be from 1 to {MAX_THREADS}")
        if self.model is not None and not (operator.loss or operator.pools):
            raise InputError(f"{operator.name} takes nothing from a model. Leave out ", Option("model"))
        if self.target_model is not None and not any(head.option == "target_model" for head in operator.heads):
            raise InputError(f"{operator.name} has no target's head. Leave out ", Option("target_model"))
        known = [attribute.name for attribute in operator.attributes]
        for name in sorted(self.flags.keys() - known):
            raise InputError(f"{operator.name} has no attribute {name!r}. It has: {', '.join(known) or 'none'}")

    @property
    def operator(self) -> Operator:
        return ops.find(self.name)[0]

    @property
    def thread_count(self) -> int:
        return int(self.threads or usable_cores())

    @property
    def has_loss(self) -> bool:
        """Whether a loss is among the results."""
        loss = self.operator.loss
        return bool(loss) and (not self.grad if self.outputs is None else loss in self.outputs)
