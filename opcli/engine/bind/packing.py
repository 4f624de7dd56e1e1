"""Packed rows: cu_seqlens, or position ids that fall back, cut them into documents."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from opcli.engine.bind.tensors import Binding, Probe
from opcli.errors import InputError, ignoring
from opcli.host import Array
from opcli.ops.tensors import MASK
from opcli.storage.members import Member
from opcli.storage.offsets import Offsets, Regular, Sequences
from opcli.storage.packing import documents
from opcli.storage.source import ArraySource, Source, flat
from opcli.storage.spelling import PACKED_OFFSETS, level_name

POSITIONS = "position_ids"


class Packed(NamedTuple):
    offsets: Source
    axes: int
    """The leading axes that the offsets run over."""
    member: Member | None = None
    """None if they follow from the position ids."""


def _spans_two_axes(offsets: Source, data: Source) -> bool:
    entries = flat(offsets)
    end = np.asarray(entries.read(entries.rows - 1, entries.rows))[0] if entries.rows else data.rows
    return bool(end != data.rows and (len(data.shape) > 2 or end == data.rows * data.width))


def by_offsets(binding: Binding, data: Member, axes: int) -> Packed | None:
    """`axes` is what the data's shape tells of its leading axes. For pooling, it may tell too little."""
    if (member := binding.beside(data, *PACKED_OFFSETS)) is None:
        return None
    if binding.request.operator.pools and axes == 1 and binding.probe(_spans_two_axes, member, data):
        axes = 2
    return Packed(member.source, axes, member)


class Layout(NamedTuple):
    axes: int
    sequences: Sequences | None
    """None if they are the rows of a padded batch."""
    needs_lod: bool
    """Nothing else gives the job its sequences, so one row of one document counts as packed too."""
    is_always_packed: bool


def _documents(layout: Layout, positions: Source, data: Source, mask: Source | None = None) -> Array | None:
    lead = data.shape[: layout.axes]
    rows = math.prod(lead)
    sequences = layout.sequences or Regular(math.prod(lead[:-1]), math.prod(lead[-1:]))
    if layout.axes > 1 and positions.shape in (lead[-1:], (1, lead[-1])):  # one row of them for the whole batch
        positions = ArraySource(positions.label, positions.whole().reshape(1, -1).repeat(sequences.sequences, 0))
    if flat(positions).rows != rows or (mask and flat(mask).rows != rows):
        return None
    is_packed = layout.is_always_packed or (layout.needs_lod and sequences.sequences == 1)
    return documents(positions, mask, sequences, always=is_packed)


def _has_two_axes(positions: Source, data: Source) -> bool:
    return len(positions.shape) == 2 and positions.shape[1] != 1 and positions.shape[1:] == data.shape[1:2]


def by_positions(
    binding: Binding, data: Member, axes: int, lod: list[Offsets], sources: dict[str, Source]
) -> Packed | None:
    """The documents within the sequences of `lod` or of a padded batch, unless each of those is one."""
    if (member := binding.beside(data, POSITIONS)) is None:
        return None
    name = binding.request.operator.inputs[0].name
    if binding.request.operator.pools and axes == 1 and not lod and binding.probe(_has_two_axes, member, data):
        axes = 2
    masks = [MASK.name] if MASK.name in sources else []
    needs_lod = binding.request.operator.pools and not lod and not masks
    look = partial(_documents, Layout(axes, lod[-1] if lod else None, needs_lod, binding.request.always_packed))
    offsets = look(member.source, *(sources[each] for each in (name, *masks)))
    members = member, data, *(binding.members[each] for each in masks)
    binding.probes.append(Probe(look, members, offsets, "" if offsets is None else level_name(name, 0)))
    binding.is_repeatable &= not lod
    if offsets is None:
        return None
    if len(lod) > 1:
        problem = f"{member.source.label} fall back within a sequence, but {name} has a LoD of several levels. Give "
        raise InputError(problem, ignoring(member.name))
    return Packed(ArraySource(member.source.label, offsets), axes)
