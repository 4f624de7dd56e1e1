"""Refuses inputs that would change the result but are not used."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from opcli import ops
from opcli.engine.bind import attributes
from opcli.engine.bind.lod import Rows
from opcli.engine.bind.names import meaning_of
from opcli.engine.bind.tensors import Binding
from opcli.errors import Either, InputError, ignoring
from opcli.host import plain
from opcli.models import CONFIG
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Operator
from opcli.ops.foreign import LOGIT_SETTINGS, has_value
from opcli.ops.losses import AXIS
from opcli.ops.tensors import Role, Tensor
from opcli.storage import layers
from opcli.storage.container import Container
from opcli.storage.members import Member, answering, listing
from opcli.storage.output import record_of
from opcli.storage.spelling import normal, words

WEIGHING = words("mask weight scale")
OF_A_LOSS = words("loss criterion")
TABLES = Role.TABLE, Role.TILED


def _declared(operator: Operator) -> list[Tensor | Attribute]:
    return [*operator.inputs, *operator.attributes]


def _names(declared: Tensor | Attribute) -> set[str]:
    return set(map(normal, (declared.name, *(declared.aliases.also if isinstance(declared, Tensor) else ()))))


@cache
def _honoured(operator: Operator) -> dict[str, str]:
    """The operator's tensors and attributes, by each of their normal names."""
    return {name: each.name for each in _declared(operator) for name in _names(each)}


@cache
def _affecting() -> dict[str, Tensor | Attribute]:
    """All that an operator declares to affect a result, by each of its normal names."""
    declared = [each for op in ops.operators() for each in _declared(op) if each.affects_result]
    return {name: each for each in declared for name in sorted(_names(each))}


def _refusal(operator: Operator, container: Container, name: str) -> InputError:
    problem = f"{operator.name} does not take it"
    if normal(name) in _honoured(operator):
        problem = f"it would be left behind. Supply it with --with {container.label}"
    elif operator.instead:
        problem += f" ({operator.instead} takes padding)"
    cause = f"{container.label_of(name)} would change the result, and {problem}"
    return InputError(f"{cause}. To run without it, give ", ignoring(name))


def _shape(member: Member) -> list[int] | None:
    """Without the axes of 1. It is None for a scalar, and for what is no tensor."""
    shape = layers.shape_of(member)
    return [size for size in shape if size != 1] if shape else None


def _tensors(container: Container) -> list[str]:
    """A file may hold many groups, so a batch lists its tensors once."""
    if "tensors" not in container.derived:
        container.derived["tensors"] = container.tensors()
    return container.derived["tensors"]


class Beside:
    """The checks of what lies beside a job's tensors."""

    def __init__(self, binding: Binding, used: set[Member], rows: Rows, attrs: Mapping[str, Any]) -> None:
        self._binding = binding
        self._operator = operator = binding.request.operator
        self._settled = used | binding.set_aside
        self._rows = rows
        self._attrs = attrs
        self._data = rows.sources.get(operator.inputs[0].name)
        data = binding.members.get(operator.inputs[0].name)
        # A tensor that is bound from a dump may have its mask beside it.
        self._dump = data.container if data and data.container not in binding.containers else None

    def check(self) -> None:
        for container in (*attributes.lineage(self._binding.containers), *filter(None, [self._dump])):
            unused = [name for name in _tensors(container) if Member(container, name) not in self._settled]
            members = [name for name in unused if not self._is_dealt_with(container, name)]
            for name in members:
                if self._is_left_behind(Member(container, name)):
                    raise _refusal(self._operator, container, name)
            settings = [name for name in container.attributes() if not self._is_dealt_with(container, name)]
            if (members or settings) and not record_of(container):
                self._check_settings(container, members, settings)

    def _is_dealt_with(self, container: Container, name: str) -> bool:
        """Whether it is left out on purpose, or bears a name under which the job has what it needs."""
        binding = self._binding
        if binding.ignores(name):
            return True
        if (own := _honoured(self._operator).get(normal(name))) is None:
            return False
        return container is not self._dump or own in binding.members or binding.request.flags.get(own) is not None

    def _is_left_behind(self, member: Member) -> bool:
        if (declared := _affecting().get(normal(member.name))) is None:
            return self._weighs(member)
        return isinstance(declared, Tensor) and not self._binding.ignores(*_names(declared))

    def _weighs(self, member: Member) -> bool:
        """Whether a tensor is named like a mask, a weight or a scale, and has a number for each row or class."""
        layer, _, own = member.name.rpartition(".")
        is_of_a_layer = layer and words(own) & words("weight scale") and not words(layer) & OF_A_LOSS
        if not words(own) & WEIGHING or is_of_a_layer or "grad" in words(own) or (shape := _shape(member)) is None:
            return False
        self._binding.is_for_one_shape = True
        self._binding.is_repeatable &= not self._rows.is_packed  # whose sequences no shape tells
        return shape in [[size for size in each if size != 1] for each in self._counts()]

    def _counts(self) -> Iterator[tuple[int, ...]]:
        """The shapes with a number for each row, sequence, class or table row."""
        if self._data:
            lead = self._data.shape[: self._rows.axes]
            yield from (lead, (math.prod(lead),))
            sequences = self._rows.lod[-1].sequences if self._rows.lod else math.prod(lead[:-1])
            if sequences > 1:
                yield (sequences,)
            if self._operator.inputs[0].shape.endswith(" K"):
                yield self._data.shape[-1:]
        for tensor in self._operator.inputs:
            if tensor.role in TABLES and tensor.name in self._rows.sources:
                yield self._rows.sources[tensor.name].shape[:1]

    def _check_settings(self, container: Container, members: list[str], settings: list[str]) -> None:
        names = {name for name, each in _affecting().items() if isinstance(each, Attribute)}
        names |= set(map(normal, self._operator.mirrored))
        for name in (name for name in (*members, *settings) if normal(name) in names):
            try:
                value = container.value(name) if name in members else container.attribute(name)
            except InputError:
                value = "more than one value"
            if not self._is_neutral(normal(name), value):
                raise _refusal(self._operator, container, name)

    def _is_neutral(self, name: str, value: Any) -> bool:
        declared = _affecting().get(name)
        if declared is AXIS:
            return has_value(AXIS, value, -1, len(self._data.shape) - 1 if self._data else 1)
        if isinstance(declared, Attribute):
            return has_value(declared, value, self._attrs.get(declared.name, declared.default))
        is_neutral = next(each for own, each in self._operator.mirrored.items() if normal(own) == name)
        return is_neutral(plain(value), self._attrs)


def check_bias(binding: Binding, bias: Tensor, table: Member) -> None:
    """Refuse a bias that lies beside a table and would be left behind."""
    for holder, name in layers.biases_of(table, bias.name, binding.files):
        if name not in binding.request.ignore and Member(holder, name) not in binding.members.values():
            raise InputError(
                f"{holder.label_of(name)} lies beside {bias.bias_of} and looks like its bias, which would be left "
                f"behind. ",
                Either(f"Bind it with --input {bias.name}=SOURCE", f"Name it {bias.name}"),
                ", or give ",
                ignoring(bias.name),
            )


def _rest_of_layer(binding: Binding, name: str, aliases: list[str]) -> Iterator[Member]:
    """The unused tensors of the layer of a table. `aliases` are the other names of its weight."""
    table = binding.members[name]
    bias = next((each.name for each in binding.request.operator.inputs if each.bias_of == name), None)
    is_bias_settled = bias in binding.members or bias in binding.left_out
    is_grouped = table.container.parent is not None and table.container not in binding.containers
    in_use = {member.name for member in binding.members.values()} | set(aliases)
    for holder in layers.holders_beside(table.container, binding.files):
        found = (each for weight in (table.name, *aliases) for each in layers.same_layer(holder, weight, is_grouped))
        for other in dict.fromkeys(found):
            if other in in_use or binding.ignores(other) or (is_bias_settled and layers.BIAS.fullmatch(other)):
                continue
            # Without its config.json, X is the input of the last linear layer, and has been through any before it.
            member = Member(holder, other)
            is_before = other.endswith((".weight", ".bias")) and table.source.rows not in (_shape(member) or ())
            if not (is_before and binding.ignores(CONFIG)):
                yield member


def check_tables(binding: Binding, members: Mapping[str, Member], aliases: Mapping[str, list[str]]) -> None:
    operator = binding.request.operator
    for tensor in operator.inputs:
        if tensor.bias_of in members and tensor.name not in members and tensor.name not in binding.left_out:
            check_bias(binding, tensor, members[tensor.bias_of])
    for name in (each.name for each in operator.inputs if each.role in TABLES and not each.bias_of):
        if name in members and (rest := list(_rest_of_layer(binding, name, aliases.get(name, [])))):
            names = [member.name for member in rest]
            raise InputError(
                f"{rest[0].container.label_of(listing(names))} belong{'s' if len(names) == 1 else ''} to the layer of "
                f"{name}, and {operator.name} would compute that layer without. Merge an adapter or a quantisation "
                f"scale into {name} first. To run all the same, give ",
                ignoring(*names),
            )


def _is_there(binding: Binding, name: str) -> bool:
    holders = list(attributes.lineage(binding.containers))
    for member in binding.members.values():
        holders += layers.holders_beside(member.container, binding.files)
    return any(answering(each, [name]) or name in each.attributes() for each in holders)


def _is_known(binding: Binding, name: str) -> bool:
    from opcli.models.forms import is_setting

    operator = binding.request.operator
    settings = CONFIG, *LOGIT_SETTINGS, *operator.mirrored, *(attribute.name for attribute in operator.attributes)
    if normal(name) in (*map(normal, settings), *_affecting()) or is_setting(name):
        return True
    return bool(meaning_of(name, binding.known) or layers.BIAS.fullmatch(name))


def check_ignored(binding: Binding) -> None:
    """A name that leaves nothing out is probably misspelt."""
    for name in binding.request.ignore:
        if not (_is_there(binding, name) or _is_known(binding, name)):
            raise InputError(ignoring(name), ": there is no such tensor or attribute")
