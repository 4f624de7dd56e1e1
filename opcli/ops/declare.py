"""The words in which an operator is declared. Flags, help, validation and blocks all follow from them."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from opcli.errors import InputError, Option, Words
from opcli.host import Array
from opcli.host.forks import cached_property
from opcli.ops.attributes import Attribute
from opcli.ops.foreign import IsNeutral
from opcli.ops.specs import Inferred, Spec, Specs, Survey
from opcli.ops.tensors import Role, Tensor

SPARSE = Attribute("is_sparse", bool, False, "Give W@GRAD row-sparse: the rows in use alone.")
# A data file must never make opcli open a URL, so these are not read from files.
PREFETCH = EPMAP, TABLE_NAMES, HEIGHT_SECTIONS, REMOTE_PREFETCH = (
    Attribute("epmap", list, None, "Files or URLs that hold consecutive row ranges of W.", from_files=False),
    Attribute("table_names", list, None, "The dataset in each shard.  [default: W]", from_files=False),
    Attribute("height_sections", list, None, "The rows in each shard, to be checked.", from_files=False),
    Attribute("remote_prefetch", bool, None, "Fetch W from its shards. Implied by --epmap.", from_files=False),
)

Changes = Mapping[str, Tensor | None]


class HeadNames(NamedTuple):
    """The tensors and attributes that stand for a language model's head, and the option that names its folder."""

    option: str = "model"
    features: str = "X"
    weight: str = "W"
    bias: str = "Bias"
    scale: str = "logit_scale"
    cap: str = "softcap"


class Mean(NamedTuple):
    """A figure of a loss's report: the mean, over the rows that count, of a function of a result."""

    name: str
    result: str
    of: Callable[[Array], Array] = lambda values: values
    """It gives 0 for a row that does not count."""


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
    means: tuple[Mean, ...] = ()
    has_percentiles: bool = False
    """The loss is never below 0, and its report gives its distribution."""
    label: str = ""
    """The input that holds each row's true classes."""
    soft_labels: str = ""
    """The attribute that makes the labels a weight for each class."""
    class_axis: str = ""
    """The attribute that names the axis of the classes. Passes always see that axis last."""
    heads: tuple[HeadNames, ...] = ()
    """What a model's folder can supply."""
    mirrored: Mapping[str, IsNeutral] = field(default_factory=dict)
    """Settings of the like function in other libraries, each with the test of whether it is neutral."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """Names that are read instead, all together, when the first of these inputs is missing."""
    instead: str = ""
    """The operator to name when this one is given padding. It then takes no leading axes."""
    select: Callable[[frozenset[str], Mapping[str, Any], frozenset[str]], Changes] = lambda names, attrs, given: {}
    """From the names that are there, the attributes and which of them were given: declarations that change, or None
    for a tensor that is not used."""
    survey: Callable[[Mapping[str, Spec], Callable[[str], Array]], Survey] = lambda inputs, read: Survey()
    """The step before `infer`, for sizes that only the data can give."""
    infer: Callable[[Specs], Inferred] = lambda specs: Inferred()
    """Checks sizes and attributes against each other, and says how the job runs. It must be a pure function."""
    explain: Callable[[Any, Any, int], None] = lambda job, block, item: None
    """From the job and a block, raises the refusal of an item that a kernel turned down, if no `Bounds` cover it."""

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
        """Whether the main output has a row for each sequence."""
        return self.outputs[0].role is Role.SEQUENCE

    @cached_property
    def incoming(self) -> Tensor:
        output = next(tensor for tensor in self.outputs if tensor.name == self.differentiated)
        return replace(output.gradient(), lod=None)

    @cached_property
    def gradients(self) -> tuple[Tensor, ...]:
        return tuple(tensor.gradient() for tensor in self.inputs if tensor.grad)

    def results_named(self, spellings: Iterable[str], grad: bool) -> tuple[str, ...]:
        """The results that a user has named, in the declared order. Case, underscores and @ do not count."""
        names = {re.sub("[_@]", "", each.name.lower()): each.name for each in (*self.outputs, *self.gradients)}
        known = [tensor.name for tensor in (*self.outputs, *(self.gradients if grad else ()))]
        chosen = set()
        for spelling in list(spellings) or [""]:
            name = names.get(re.sub("[_@]", "", str(spelling).strip().lower()))
            if name not in known:
                fix = (". For a gradient, give ", Option("grad", True)) if name else ()
                raise InputError(f"{self.name} has no result {spelling!r}. It has {', '.join(known)}", *fix)
            chosen.add(name)
        return tuple(name for name in known if name in chosen)

    def or_soft_labels(self, lead_in: str) -> tuple[Words, ...]:
        """The end of a refusal of labels, if the operator can take them as weights."""
        return (lead_in, Option(self.soft_labels, True)) if self.soft_labels else ()

    def reads(self, grad: bool) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.stored, self.incoming) if grad else self.inputs

    def writes(self, grad: bool) -> tuple[Tensor, ...]:
        return self.gradients if grad else self.outputs


def required(*tensors: Tensor) -> dict[str, Tensor | None]:
    return {tensor.name: replace(tensor, optional=False) for tensor in tensors}


def optional(*tensors: Tensor) -> dict[str, Tensor | None]:
    return {tensor.name: replace(tensor, optional=True) for tensor in tensors}
