"""Holds files and groups against each other."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opcli.checks import walk
from opcli.checks.sparse import compare_operands, operand, parts_of
from opcli.checks.tolerance import Tolerance, Verdict, compare_tensors
from opcli.errors import InputError, NotNumbers
from opcli.host import Array
from opcli.storage.container import Container, Selected
from opcli.storage.members import answering, only
from opcli.storage.offsets import Offsets
from opcli.storage.source import PLAIN, Access, Source, check_written
from opcli.storage.spelling import level_name

EXPECTED, TOLERANCE = "expected", "tolerance"
"""The two groups of a case's file."""


@dataclass
class Comparison:
    actual: str
    expected: str
    tensors: list[Verdict] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Members of EXPECTED that are not numbers."""

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.tensors)


class _AsOffsets(Source):
    """A level of a LoD, whatever its form. It is read from its start onwards."""

    def __init__(self, level: Offsets) -> None:
        super().__init__(level.label, (level.sequences + 1,), np.dtype(np.int64))
        self._level = level

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        parts = []
        for first, offsets in self._level.windows():
            parts.append(offsets[max(start - first, bool(first)) : max(stop - first, 0)])
            if first + len(offsets) >= stop:
                break
        return np.concatenate(parts)


def compare_lod(
    actual: Container, member: str, expected: Container, name: str, may_be_missing: bool = False
) -> list[Verdict]:
    """The LoD of `member` against that of the expected tensor `name`, if that has one."""
    if not (wanted := _own_lod(expected, name)):
        return []
    try:
        given = walk.lods(actual).of(member)
    except InputError as error:
        return [Verdict(level_name(name, 0), (wanted[0].sequences + 1,), str(error))]
    if may_be_missing and not given:
        return []
    if len(given) != len(wanted):
        problem = f"the LoD has {len(given)} levels, and {len(wanted)} are expected" if given else "it is missing"
        return [Verdict(level_name(name, 0), (wanted[0].sequences + 1,), problem)]
    return [
        compare_tensors(level_name(name, at), _AsOffsets(ours), _AsOffsets(theirs))
        for at, (ours, theirs) in enumerate(zip(given, wanted, strict=True))
    ]


def compare_member(
    actual: Container | None, expected: Container, name: str, tolerance: Tolerance, lone: bool = False
) -> tuple[Verdict, str | None]:
    """The verdict, and the member of `actual` that it is about. If `lone`, that is its first, whatever its name."""
    wanted = operand(expected, name)
    check_written(wanted.values)
    if not actual or not (found := only(actual, name, principal(actual)[:1] if lone else answering(actual, [name]))):
        return Verdict(name, wanted.values.shape, "it is missing"), None
    try:
        given = operand(actual, found.name)
    except NotNumbers as error:
        return Verdict(name, wanted.values.shape, str(error)), None
    return compare_operands(name, given, wanted, tolerance), found.name


def _own_lod(group: Container, name: str) -> list[Offsets]:
    """The LoD that is stored with a tensor or under its name. Members that are no LoD of it are plain tensors."""
    lods = walk.lods(group)
    try:
        return lods.of(name) if lods.named(name) or group.tensor(name).lod else []
    except InputError:
        if lods.named(name):
            return []
        raise


def principal(group: Container) -> list[str]:
    """A group's tensors, without those that are parts of another."""
    names = walk.tensors(group)
    lods = walk.lods(group)
    parts = {part for name in names for part in parts_of(group, name)}
    parts |= {
        part for name in names if lods.named(name) and _own_lod(group, name) for part in lods.named(name).values()
    }
    return [name for name in names if name not in parts]


def _tolerances_for(group: Container) -> Container | None:
    """The group below /tolerance that belongs to a group below /expected of a case's file."""
    root = group
    group = group.parent if isinstance(group, Selected) and group.parent else group
    while root.parent:
        root = root.parent
    top, _, below = group.label.removeprefix(f"{root.label}:/").partition("/")
    found = top == EXPECTED and "opcli_case" in root.attributes() and root.locate(f"{TOLERANCE}/{below}")
    return found[0].group(found[1]) if found else None


def compare_with_lod(
    actual: Container | None, expected: Container, name: str, tolerance: Tolerance, lone: bool
) -> list[Verdict]:
    verdict, member = compare_member(actual, expected, name, tolerance, lone)
    if actual and member and not verdict.problem:
        return [verdict, *compare_lod(actual, member, expected, name)]
    return [verdict]


class Scope(NamedTuple):
    """Which of the expected tensors are compared."""

    pattern: tuple[str, ...] = ()
    """Those whose path begins with names that match these."""
    stops: bool = False
    """Only those up to the first that differs."""

    def may_hold(self, names: Sequence[str]) -> bool:
        return all(
            name == step or fnmatch.fnmatchcase(name, step) for name, step in zip(names, self.pattern, strict=False)
        )

    def holds(self, names: Sequence[str]) -> bool:
        return len(names) >= len(self.pattern) and self.may_hold(names)


EVERYTHING = Scope()


def _verdicts(
    comparison: Comparison, path: str, twin: Container | None, group: Container, given: Tolerance, scope: Scope
) -> Iterator[Verdict]:
    stored = _tolerances_for(group)
    names = principal(group)
    lone = bool(twin and (twin.single or group.single) and len(names) == len(principal(twin)) == 1)
    for name in (name for name in names if scope.holds([*path.split("/")[:-1], name])):
        each = stored.tensor(name) if stored and stored.locate(name) else None
        try:
            verdicts = compare_with_lod(twin, group, name, given._replace(each=each), lone)
        except NotNumbers as error:
            if not error.text:
                raise
            comparison.skipped.append(path + name)
            continue
        for verdict in verdicts:
            verdict.name = path + verdict.name
            yield verdict


def compare_containers(
    actual: Container | None, expected: Container, given: Tolerance, scope: Scope = EVERYTHING
) -> Comparison:
    comparison = Comparison(actual.label if actual else "", expected.label)
    for path, group in walk.groups(expected):
        if not scope.may_hold(path.split("/")[:-1]):
            continue
        twin = actual
        if actual and path:
            found = actual.locate(path.removesuffix("/"))
            twin = found[0].group(found[1]) if found and found[0].is_group(found[1]) else None
        for verdict in _verdicts(comparison, path, twin, group, given, scope):
            comparison.tensors.append(verdict)
            if scope.stops and not verdict.passed:
                return comparison
        for container in filter(None, (group, twin)):
            container.release()
    return comparison
