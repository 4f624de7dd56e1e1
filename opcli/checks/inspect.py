"""What a file holds, which operators fit it, and where its first NaN is."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opcli import ops
from opcli.checks import walk
from opcli.checks.statistics import Lengths, Statistics, first_bad, lengths, sequence_of, statistics
from opcli.engine.bind.tensors import Binding
from opcli.engine.prepare import prepare
from opcli.engine.request import Request
from opcli.errors import Damaged, InputError, MissingAttribute, NotNumbers
from opcli.host import Shape
from opcli.ops.job import Job
from opcli.ops.tensors import MASK, Kind, Tensor
from opcli.storage.container import Container
from opcli.storage.files import Files
from opcli.storage.offsets import Offsets
from opcli.storage.source import Source, check_written
from opcli.storage.spelling import level_name, normal


@dataclass
class TensorInfo:
    name: str
    shape: Shape | None = None
    dtype: str = ""
    storage: str = ""
    statistics: Statistics | None = None
    lod: list[Lengths] = field(default_factory=list)
    note: str = ""
    damaged: bool = False
    refused: bool = False
    """Whether the member should be a tensor and cannot be read."""


@dataclass
class Fit:
    operator: str
    grad: bool
    command: str


@dataclass
class GroupInfo:
    group: str
    attributes: dict[str, Any]
    tensors: list[TensorInfo]
    fits: list[Fit]


@dataclass
class Finding:
    group: str
    tensor: str
    position: list[int]
    value: Any
    sequence: list[int]
    """The sequence that holds it at each LoD level, from the outermost."""


def _groups_in(container: Container) -> Iterator[Container]:
    for _, group in walk.groups(container):
        yield group
        group.release()


def each_group(text: str, files: Files) -> Iterator[Container]:
    for location in files.expand(text)[0]:
        yield from _groups_in(files.container(location, shared=False))


def _every_group(text: str, files: Files, unreadable: list[InputError]) -> Iterator[Container]:
    """As `each_group`, but a folder stands for every file in and below it."""
    location = files.parse(text)
    if location.inside.strip("/") or not location.path.is_dir():
        yield from each_group(text, files)
        return
    from opcli.storage.folder import each_file

    for file in each_file(location.path):
        if isinstance(file, InputError):
            unreadable.append(file)
        else:
            with contextlib.closing(file):
                yield from _groups_in(file)


def _open(group: Container, name: str) -> Source:
    check_written(source := group.tensor(name))
    return source


def _row_of(position: list[int], shape: Shape, levels: list[Offsets]) -> int:
    """The row of an entry. The LoD of packed rows runs over several axes."""
    if not position or not levels:
        return 0
    return int(np.ravel_multi_index(position, shape)) // (math.prod(shape) // levels[-1].total)


def _describe(lods: walk.Lods, name: str) -> TensorInfo:
    info = TensorInfo(name)
    try:
        source = _open(lods.group, name)
        info.shape = source.shape
        info.dtype = source.dtype.name
        info.storage = source.storage
        info.statistics = statistics(source)
        info.lod = [lengths(level_name(name, at), level) for at, level in enumerate(lods.of(name))]
        if source.sparse:
            info.note = f"{name} is row-sparse: {source.rows:,} of {source.sparse.height:,} rows"
    except InputError as error:
        info.note = error.for_command_line()
        info.refused = not isinstance(error, NotNumbers) and info.statistics is None
        info.damaged = info.refused and isinstance(error, Damaged)
    return info


def _is_plausible(tensor: Tensor, info: TensorInfo, job: Job | None) -> bool:
    """Whether a tensor's extremes suit its declaration."""
    values = info.statistics
    if not values or values.min is None:
        return True
    beyond = (
        job
        and tensor.bounds.below in job.plan.sizes
        and values.max >= job.plan[tensor.bounds.below]
        and values.max != job.attrs.get(tensor.bounds.exempt)
    )
    is_data = tensor.kind is Kind.INTEGER and "float" in info.dtype
    return not (
        (beyond and job and MASK.name not in job.plan) or is_data or (tensor.numerics.positive and values.min < 0)
    )


def _fit(request: Request, group: Container, files: Files, found: dict[str, TensorInfo]) -> Fit | None:
    operator = request.operator
    flags = list[str]()
    job = None
    try:
        binding = Binding(request, group, files)
        try:
            job = prepare(request, group, files).bound.job
        except MissingAttribute as missing:
            given = {*group.attributes(), *group.names()}
            wanted = [a for a in operator.attributes if a.name == missing.name or (a.required and a.name not in given)]
            flags = [f"{a.flag}|--no-{a.flag[2:]}" if a.type is bool else f"{a.flag} N" for a in wanted]
    except InputError:
        return None
    for tensor in operator.inputs:
        member = binding.members.get(tensor.name)
        slot = job and job.plan.inputs.get(tensor.name)
        if (
            member
            and member.name in found
            and (slot or not job)
            and not _is_plausible(slot.tensor if slot else tensor, found[member.name], job)
        ):
            return None
    place = f"./{group.label}" if group.label.startswith("-") else group.label
    words = ["opcli run", operator.name, shlex.quote(place), *(["--grad"] if request.grad else []), *flags]
    return Fit(operator.name, request.grad, " ".join(words))


def _fits(group: Container, files: Files, found: dict[str, TensorInfo]) -> list[Fit]:
    names = set(map(normal, found))
    fits = []
    for operator in ops.operators():
        tensors = operator.reads(bool(operator.differentiated))
        if group.single or names & {
            normal(name) for t in tensors for name in (*t.spellings, *operator.stand_ins.values())
        }:
            fits += [
                _fit(Request(operator.name, grad), group, files, found)
                for grad in ((False, True) if operator.differentiated else (False,))
            ]
    return [fit for fit in fits if fit]


def describe(group: Container, files: Files) -> GroupInfo:
    attributes = {name: group.value(name) for name in group.tensors() if walk.is_attribute(group, name)}
    for name in group.attributes():
        try:
            attributes[name] = group.attribute(name)
        except InputError:
            attributes[name] = "(cannot be read)"
    lods = walk.Lods(group)
    found = {name: _describe(lods, name) for name in walk.tensors(group)}
    return GroupInfo(group.label, attributes, list(found.values()), _fits(group, files, found))


def check_finite(text: str, files: Files) -> tuple[Finding | None, int]:
    """The first bad value, and the number of tensors that were looked at."""
    count = 0
    masked = {normal(tensor.name) for op in ops.operators() for tensor in op.outputs if tensor.numerics.masked}
    unreadable: list[InputError] = []
    for group in _every_group(text, files, unreadable):
        for name in walk.tensors(group):
            try:
                bad = first_bad(_open(group, name), normal(name) in masked)
            except NotNumbers as error:
                if not error.text:
                    unreadable.append(error)
                continue
            count += 1
            if bad:
                sequence: list[int] = []
                with contextlib.suppress(InputError):
                    levels = walk.Lods(group).of(name)
                    sequence = sequence_of(_row_of(bad[0], group.tensor(name).shape, levels), levels)
                return Finding(group.label, name, *bad, sequence), count
    if unreadable:
        raise InputError(f"the {count:,} tensors are finite, but a NaN could hide in what is not one: {unreadable[0]}")
    if count == 0:
        raise InputError(f"{text} holds no tensor, so there is nothing to check")
    return None, count
