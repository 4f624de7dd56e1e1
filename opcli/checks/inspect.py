"""What a file holds, which operators fit it, and where its first NaN is."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from opcli import ops
from opcli.checks import walk
from opcli.checks.statistics import Level, Statistics, first_bad, lengths, sequence_of, statistics
from opcli.engine.bind import Binding
from opcli.engine.convert import is_float
from opcli.engine.names import lod_name
from opcli.engine.offsets import Offsets
from opcli.engine.plan import check_written, make_plan
from opcli.engine.request import Request
from opcli.errors import InputError, MissingAttribute, NotNumbers
from opcli.host import Shape
from opcli.host.threads import usable_cores
from opcli.ops.declare import GRAD, Kind
from opcli.storage.files import Files, natural
from opcli.storage.source import Container, Source


@dataclass
class TensorInfo:
    name: str
    shape: Shape | None = None
    dtype: str = ""
    storage: str = ""
    statistics: Statistics | None = None
    lod: list[Level] = field(default_factory=list)
    note: str = ""
    damaged: bool = False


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
    """At each LoD level, from the outermost."""


def each_group(text: str, files: Files) -> Iterator[Container]:
    for location in files.expand(text)[0]:
        for _, group in walk.groups(files.container(location, shared=False)):
            yield group
            group.release()


def _open(group: Container, name: str) -> Source:
    source = group.tensor(name)
    source.threads = usable_cores()
    check_written(source)
    return source


def _checked(levels: list[Offsets], source: Source, name: str) -> list[Offsets]:
    total = source.rows
    for level in reversed(levels):
        level.check(total, f"rows of {name}" if level is levels[-1] else "sequences of the level below")
        total = level.sequences
    return levels


def _levels(group: Container, name: str) -> list[Offsets]:
    """A tensor's LoD. One that is named after the tensor must be right; a bare `offsets` is taken where it fits."""
    source, names = group.tensor(name), group.tensors()

    def named(owner: str, bare: bool) -> list[Offsets]:
        found = {level: member for member in names if (level := lod_name(member, owner, bare))}
        return [Offsets(group.tensor(found[level]), level == "@LENGTHS") for level in sorted(found, key=natural)]

    if own := named(name, False) or [Offsets(level, False) for level in source.lod]:
        return _checked(own, source, name)
    with contextlib.suppress(InputError):
        return [] if lod_name(name, "") else _checked(named(name.removesuffix(GRAD), True), source, name)
    return []


def _describe(group: Container, name: str) -> TensorInfo:
    info = TensorInfo(name)
    try:
        source = _open(group, name)
        info.shape, info.dtype, info.storage = source.shape, source.dtype.name, source.storage
        info.statistics = statistics(source)
        info.lod = [lengths(f"{name}@LOD{at}", level) for at, level in enumerate(_levels(group, name))]
    except InputError as error:
        info.note, info.damaged = str(error), not isinstance(error, NotNumbers) and info.statistics is None
    return info


def _fit(request: Request, group: Container, files: Files, found: dict[str, TensorInfo]) -> Fit | None:
    operator, flags, sizes = request.operator, list[str](), {}
    try:
        binding = Binding(request, group, files)
        try:
            sizes = make_plan(binding).job.sizes
        except MissingAttribute as missing:
            given = {*group.attributes(), *group.names()}
            wanted = [a for a in operator.attributes if a.name == missing.name or (a.required and a.name not in given)]
            flags = [f"{attribute.flag} N" for attribute in wanted]
    except InputError:
        return None
    for tensor in operator.inputs:
        member = binding.members.get(tensor.name)
        values = found[member.name].statistics if member in binding.used and member and member.name in found else None
        if member and values and values.min is not None:
            beyond = tensor.below in sizes and values.max >= sizes[tensor.below].value
            data = tensor.kind is Kind.INTEGER and is_float(member.source.dtype)
            if beyond or data or (tensor.positive and values.min < 0):
                return None
    place = f"./{group.label}" if group.label.startswith("-") else group.label
    words = ["opcli run", operator.name, shlex.quote(place), *["--grad"] * request.grad, *flags]
    return Fit(operator.name, request.grad, " ".join(words))


def describe(group: Container, files: Files) -> GroupInfo:
    attributes = {name: group.value(name) for name in group.tensors() if walk.is_attribute(group, name)}
    for name in group.attributes():
        try:
            attributes[name] = group.attribute(name)
        except InputError:
            attributes[name] = "(cannot be read)"
    found = {name: _describe(group, name) for name in walk.tensors(group)}
    requests = [
        Request(op.name, grad) for op in ops.operators() for grad in (False, True)[: 1 + bool(op.differentiated)]
    ]
    fits = [fit for request in requests if found and (fit := _fit(request, group, files, found))]
    return GroupInfo(group.label, attributes, list(found.values()), fits)


def check_finite(text: str, files: Files) -> tuple[Finding | None, int]:
    """The first bad value, and the number of tensors that were looked at."""
    count = 0
    unreadable: NotNumbers | None = None
    for group in each_group(text, files):
        for name in walk.tensors(group):
            try:
                bad = first_bad(_open(group, name))
            except NotNumbers as error:
                if not error.text:
                    unreadable = unreadable or error
                continue
            count += 1
            if bad:
                sequence: list[int] = []
                with contextlib.suppress(InputError):
                    sequence = sequence_of((bad[0] or [0])[0], _levels(group, name))
                return Finding(group.label, name, *bad, sequence), count
    if unreadable:
        raise InputError(f"the {count:,} tensors are finite, but a NaN could hide in what is not one: {unreadable}")
    if count == 0:
        raise InputError(f"{text} holds no tensor, so there is nothing to check")
    return None, count
