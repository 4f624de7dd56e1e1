"""Finds the LoD of an operator's data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opcli.engine.bind import packing
from opcli.engine.bind.tensors import Binding
from opcli.engine.plan.shapes import leading_axes
from opcli.errors import Either, InputError, ignoring
from opcli.host import INT64, Array, DType, Shape
from opcli.ops.tensors import MASK, Role
from opcli.storage.arrays import Arrays
from opcli.storage.container import Container
from opcli.storage.convert import convert
from opcli.storage.members import Member, only
from opcli.storage.offsets import Offsets, checked_levels
from opcli.storage.source import PLAIN, Access, Source
from opcli.storage.spelling import Form, LevelName, level_name, level_of, normal


class Found(NamedTuple):
    source: Source
    form: Form
    member: Member | None = None
    """None if the level is stored with the tensor itself."""


def _levels_in(
    binding: Binding, container: Container, owner: str, name: str, bare: bool = True
) -> dict[LevelName, Member]:
    """The levels of `owner` in one container, but for those that `--input` gives for the tensor `name`."""
    candidates: dict[int, list[str]] = {}
    for member in container.names():
        level = level_of(member, owner, bare)
        if level and member not in binding.request.ignore and not container.is_group(member):
            candidates.setdefault(level.number, []).append(member)
    found = {}
    for number, members in candidates.items():
        exact = [member for member in members if member == level_name(owner, number)]
        is_explicit = level_name(name, number) in map(str, binding.explicit)
        if not is_explicit and (chosen := only(container, level_name(name, number), exact or members)):
            found[level_of(chosen.name, owner) or LevelName(number)] = chosen
    return found


def _find(binding: Binding, name: str, own: Sequence[Source]) -> list[Found]:
    """The levels, outermost first. What is named after the dataset itself comes before what fits its role."""
    member = binding.members[name]
    levels = {each.level: found for each, found in binding.explicit.items() if each.name == name and each.level}
    if not levels and level_name(name, 0) in binding.left_out:
        return []
    if all(level.form is Form.OFFSETS for level in levels):
        is_the_input = member.container is binding.main and normal(member.name) == normal(name)
        beside = _levels_in(binding, member.container, member.name, name, bare=is_the_input)
        if own and not levels and not beside:
            return [Found(level, Form.OFFSETS) for level in own]
        for level, rival in beside.items() if own and not levels else ():
            if rival.name != level_name(member.name, level.number):
                raise InputError(
                    f"{rival.source.label} and {own[0].label} each give the offsets of {name}. Choose with ",
                    Either(f"--input {level_name(name, level.number)}={rival.name}, or with "),
                    ignoring(rival.name),
                )
        if not beside:
            offers = {container: _levels_in(binding, container, name, name) for container in binding.containers}
            first = binding.first(level_name(name, 0), (next(iter(offer.values()), None) for offer in offers.values()))
            beside = offers[first.container] if first else _levels_in(binding, member.container, name, name)
        levels = beside | levels
    ordered = sorted(levels, key=lambda level: level.number)
    for at, level in enumerate(ordered):
        if level.form is not Form.OFFSETS and len(levels) > 1:
            label = levels[level].source.label
            raise InputError(f"{label} gives the {level.form.value} of one level, but {name} has offsets too")
        if level.number != at:
            raise InputError(f"{levels[ordered[-1]].source.label} is there, but {level_name(name, at)} is missing")
    return [Found(levels[level].source, level.form, levels[level]) for level in ordered]


class _Implied(Source):
    """Rows of which only the shape is known. A job that reads them is refused."""

    has_values = False

    def __init__(self, label: str, shape: Shape, dtype: DType, refusal: InputError) -> None:
        super().__init__(label, shape, dtype)
        self._refusal = refusal

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        raise self._refusal


def imply_rows(binding: Binding) -> None:
    """Where the rows of a pool's gradient are missing, their LoD and the output's gradient give their shape."""
    operator = binding.request.operator
    data = operator.inputs[0]
    if not data.grad or data.name in binding.members or operator.incoming.name not in binding.members:
        return
    incoming = binding.members[operator.incoming.name].source
    refusal = binding.missing(data)

    def imply(rows: int) -> None:
        source = _Implied(data.name, (rows, *incoming.shape[1:]), incoming.dtype, refusal)
        binding.members[data.name] = Member(Arrays({data.name: source}), data.name)

    imply(0)  # the LoD is sought beside the data
    found = _find(binding, data.name, [])
    if not found or found[-1].form is Form.STARTS:
        raise refusal
    source, form, _ = found[-1]
    rows = 0
    for first, values in source.windows():
        numbers = convert(values[:, None], INT64, source.label, source.shape, first)
        rows = rows + int(numbers.sum()) if form is Form.LENGTHS else int(numbers[-1, 0])
    imply(max(rows, 0))
    binding.is_repeatable = False


class Rows(NamedTuple):
    """How the data's rows are laid out."""

    sources: dict[str, Source]
    axes: int
    lod: list[Offsets]
    members: list[Member]
    """Those that hold the LoD."""
    is_packed: bool = False


def _as_lists(sources: Mapping[str, Source], names: Sequence[str]) -> dict[str, Source]:
    """With a LoD for each of these tensors that was stored as lists of one length."""
    return {name: source.ragged() if name in names else source for name, source in sources.items()}


def _stored(binding: Binding, given: Mapping[str, Source], attrs: Mapping[str, Any]) -> Rows:
    """By the LoD that is stored, if there is one."""
    operator = binding.request.operator
    sources = dict(given)
    data = operator.inputs[0].name
    reads = operator.reads(binding.request.grad)
    by_rows = [each.name for each in reads if each.name in sources and each.role is Role.ROW]
    if found := _find(binding, data, sources[data].lod):
        sources = _as_lists(sources, [name for name in by_rows if sources[name].rows != sources[data].rows])
    elif operator.pools and leading_axes(operator, sources, attrs, has_lod=True) == 1:
        lists = _as_lists(sources, by_rows)
        sources = lists if (found := _find(binding, data, lists[data].lod)) else sources
    axes = leading_axes(operator, sources, attrs, bool(found))
    rows = sources[data].rows
    if found and axes > 1:
        source, form, member = found[0]
        if MASK.name in sources and form is Form.LENGTHS and source.rows * source.width == rows:
            return Rows(sources, axes, [], [])  # the mask says the same, and more
        raise InputError(
            f"{source.label} cuts rows into sequences, but {data} has the shape {list(sources[data].shape)} "
            f"of a padded batch. Give its padding as a {MASK.name} [B, T], and ",
            ignoring(member.name if member else level_name(data, 0)),
        )
    lod = checked_levels(data, rows, [(level.source, level.form) for level in found])
    for other in (sources[name] for name in by_rows if lod and name != data and sources[name].lod):
        lod[-1].require_equal(Offsets(other.lod[-1], Form.OFFSETS, other.rows))
    return Rows(sources, axes, lod, [level.member for level in found if level.member])


def _with_documents(binding: Binding, rows: Rows) -> Rows:
    name = binding.request.operator.inputs[0].name
    data = binding.members[name]
    packed = packing.by_offsets(binding, data, rows.axes)
    if packed and packed.member and rows.lod and packed.member not in rows.members:
        label = packed.offsets.label
        problem = (
            f"{label} and {rows.lod[-1].label} each cut the rows of {name} into sequences. Leave one out, as with "
        )
        raise InputError(problem, ignoring(packed.member.name))
    if not (packed := packed or packing.by_positions(binding, data, rows.axes, rows.lod, rows.sources)):
        return rows
    count = math.prod(rows.sources[name].shape[: packed.axes])
    lod = checked_levels(name, count, [(packed.offsets, Form.OFFSETS)])
    return Rows(rows.sources, packed.axes, lod, [packed.member] if packed.member else rows.members, is_packed=True)


def bind_lod(binding: Binding, given: Mapping[str, Source], attrs: Mapping[str, Any]) -> Rows:
    """The tensors with the data's checked LoD. Equal lists become a LoD if need be."""
    operator = binding.request.operator
    data = operator.inputs[0]
    if not data.lod:
        return Rows(dict(given), leading_axes(operator, given, attrs, has_lod=False), [], [])
    rows = _stored(binding, given, attrs)
    if MASK in operator.inputs:
        rows = _with_documents(binding, rows)
    if operator.pools and rows.axes == 1 and not rows.lod:
        offsets = replace(data, name=level_name(data.name, 0), help="the LoD offsets, such as [0, 3, 5]")
        raise binding.missing(offsets, f". A padded batch [B, T, ...] needs a {MASK.name} [B, T] instead")
    return rows
