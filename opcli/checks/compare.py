"""Holds files, groups or folders against each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from opcli import ops
from opcli.checks import walk
from opcli.checks.sparse import PARTS, compare_operands, operand
from opcli.checks.tolerance import Verdict
from opcli.engine.names import answering, normal, only
from opcli.errors import InputError, NotNumbers
from opcli.host.threads import usable_cores
from opcli.storage.files import Files, Location, natural, parse
from opcli.storage.source import Container

SUFFIXES = (".h5", ".hdf5", ".npz", ".npy", ".safetensors", ".mat")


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


def compare_member(
    actual: Container | None, expected: Container, name: str, rtol: float | None, atol: float | None
) -> Verdict:
    wanted, found = operand(expected, name), None
    if actual:
        lone = (actual.single or expected.single) and len(candidates := walk.tensors(actual)) == 1
        found = only(
            actual, name, candidates if lone and len(walk.tensors(expected)) == 1 else answering(actual, [name])
        )
    if not actual or not found:
        return Verdict(name, wanted.values.shape, "it is missing")
    try:
        given = operand(actual, found.name)
    except NotNumbers as error:
        return Verdict(name, wanted.values.shape, str(error))
    wanted.values.threads = given.values.threads = usable_cores()
    return compare_operands(name, given, wanted, rtol, atol)


def compare_containers(
    actual: Container | None, expected: Container, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    comparison = Comparison(actual.label if actual else "", expected.label)
    for path, group in walk.groups(expected):
        twin = actual
        for step in filter(None, path.split("/")):
            twin = twin.group(step) if twin and step in twin.names() and twin.is_group(step) else None
        names = walk.tensors(group)
        sparse = [name for name in names if name.lower().endswith("grad") and answering(group, [name + PARTS[0]])]
        parts = {normal(name + part) for name in sparse for part in PARTS}
        for name in (name for name in names if normal(name) not in parts):
            try:
                comparison.tensors.append(compare_member(twin, group, name, rtol, atol))
                comparison.tensors[-1].name = path + name
            except NotNumbers as error:
                if not error.text:
                    raise
                comparison.skipped.append(path + name)
        for container in filter(None, (group, twin)):
            container.release()
    return comparison


def _twin(folder: Path, relative: Path, inside: str) -> Path | None:
    """The file of the same name; else in another format, or under the name that `opcli run` gives its result."""
    if (folder / relative).is_file():
        return folder / relative
    results = [f".{op.name}{'-grad' * inside.rstrip('/').endswith('grad')}" for op in ops.operators()]
    names = [relative.stem + middle + suffix for middle in ("", *results) for suffix in SUFFIXES]
    found = [path for name in names if (path := folder / relative.with_name(name)).is_file()]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} each answer to {relative}. Keep one of them")
    return next(iter(found), None)


def _folders(actual: Location, expected: Location, rtol: float | None, atol: float | None) -> Iterator[Comparison]:
    paths = [path for path in expected.path.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file()]
    for path in sorted(paths, key=lambda path: natural(str(path))):
        relative = path.relative_to(expected.path)
        with Files() as files:
            # ._x is what macOS leaves beside x; and a case of an operator without a gradient has no such group.
            if path.name.startswith("._") or (
                expected.inside.strip("/") and not files.file(path).locate(expected.inside)
            ):
                continue
            twin = _twin(actual.path, relative, expected.inside)
            found = twin and (not actual.inside.strip("/") or files.file(twin).locate(actual.inside))
            given = files.container(Location(twin, actual.inside)) if twin and found else None
            comparison = compare_containers(given, files.container(Location(path, expected.inside)), rtol, atol)
            comparison.actual = comparison.actual or f"{Location(actual.path / relative, actual.inside)} (missing)"
            yield comparison


def compare(actual_text: str, expected_text: str, rtol: float | None, atol: float | None) -> list[Comparison]:
    actual, expected = parse(actual_text), parse(expected_text)
    if actual.path.is_dir() and expected.path.is_dir():
        comparisons = list(_folders(actual, expected, rtol, atol))
    else:
        with Files() as files:
            comparisons = [compare_containers(files.container(actual), files.container(expected), rtol, atol)]
    if not any(comparison.tensors for comparison in comparisons):
        raise InputError(f"{expected} holds no tensor, so there is nothing to compare")
    return comparisons


def explanation(verdict: Verdict) -> str:
    if verdict.problem:
        return verdict.problem
    worst = verdict.worst[0]
    return (
        f"{verdict.mismatches:,} of {verdict.entries:,} entries differ; the worst is at {worst.position}: "
        f"{worst.actual!s}, where {worst.expected!s} is expected"
    )


def junit(comparisons: list[Comparison]) -> bytes:
    def element(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
        texts = {key: "".join(c if c.isprintable() else "?" for c in str(value)) for key, value in fields.items()}
        return ElementTree.SubElement(parent, tag, texts)  # XML cannot hold control characters

    root = ElementTree.Element("testsuites", name="opcli compare")
    for comparison in comparisons:
        failures = sum(not verdict.passed for verdict in comparison.tensors)
        suite = element(root, "testsuite", name=comparison.expected, tests=len(comparison.tensors), failures=failures)
        for verdict in comparison.tensors:
            case = element(suite, "testcase", classname=comparison.expected, name=verdict.name)
            if not verdict.passed:
                element(case, "failure", message=explanation(verdict))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
