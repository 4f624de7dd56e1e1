"""What `compare` holds against what: two files, or two folders file by file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opcli import ops
from opcli.checks.compare import Comparison, Scope, compare_containers
from opcli.checks.tolerance import Tolerance
from opcli.errors import InputError, UnknownFormat
from opcli.storage.container import Container
from opcli.storage.files import Files, Location, is_pattern, stem
from opcli.storage.formats import SUFFIXES, is_named_like_tensors
from opcli.storage.listing import files_below


@dataclass
class Comparisons:
    files: list[Comparison] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """Files of a folder, each with the reason."""


def _twin(folder: Path, relative: Path, inside: str) -> Path | None:
    """The file of the same name; else in another format, or under the name that `opcli run` gives its result."""
    if (folder / relative).is_file():
        return folder / relative
    direction = "-grad" if inside.rstrip("/").endswith("grad") else ""
    results = [f".{op.name}{direction}" for op in ops.operators()]
    names = [stem(relative) + middle + suffix for middle in ("", *results) for suffix in ("", *SUFFIXES)]
    found = [path for name in names if (path := folder / relative.with_name(name)).is_file()]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} each answer to {relative}. Keep one of them")
    return next(iter(found), None)


def _within(files: Files, path: Path, inside: str) -> Container | None:
    is_there = not inside.strip("/") or files.file(path).locate(inside)
    return files.container(Location(path, inside)) if is_there else None


def _why_not(files: Files, path: Path, inside: str) -> str:
    """A file that is named like one of tensors must open."""
    try:
        return "" if _within(files, path, inside) else f"it has no {inside}"
    except UnknownFormat:
        if is_named_like_tensors(path):
            raise
        return "it is in no format that opcli reads"


def _chosen(folder: Path, named: Scope) -> list[Path]:
    return [path for path in files_below(folder) if named.holds(path.relative_to(folder).parts)]


def _folders(actual: Location, expected: Location, given: Tolerance, scope: Scope, named: Scope) -> Comparisons:
    """`named` chooses the files, and `scope` the tensors in each."""
    found = Comparisons()
    used = set()
    twins = set()
    for path in _chosen(expected.path, named):
        relative = path.relative_to(expected.path)
        with Files() as files:
            if reason := _why_not(files, path, expected.inside):
                found.passed_over[str(path)] = reason
                twins.add(actual.path / relative)
                continue
            used.add(twin := _twin(actual.path, relative, expected.inside))
            theirs = _within(files, twin, actual.inside) if twin else None
            if not twin and path.suffix == ".safetensors":  # the same model may be cut into other shards
                theirs = files.file(folder) if (folder := (actual.path / relative).parent).is_dir() else None
                used |= set(folder.glob("*.safetensors"))
            found.files.append(
                compare_containers(theirs, files.container(Location(path, expected.inside)), given, scope)
            )
            found.files[-1].actual = (
                found.files[-1].actual or f"{Location(actual.path / relative, actual.inside)} (missing)"
            )
        if scope.stops and not found.files[-1].passed:
            return found
    used |= twins
    extra = (path for path in _chosen(actual.path, named) if path not in used)
    found.passed_over |= {str(path): f"{expected.path} has no such file" for path in extra}
    return found


def _steps(names: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """The plain names before the first pattern, and the rest."""
    at = next((at for at, name in enumerate(names) if is_pattern(name)), len(names))
    return list(names[:at]), tuple(names[at:])


def _split(files: Files, text: str) -> tuple[Location, tuple[str, ...], tuple[str, ...]]:
    """A place without its patterns, the pattern of files below it, and that of the groups or tensors in them."""
    path, inside = files.parse(text)
    named: tuple[str, ...] = ()
    if not path.exists() and is_pattern(text):
        name, _, inside = text.partition(":")
        above, named = _steps(Path(name).parts)
        path = Path(*above)
    if not is_pattern(inside) or (not named and files.file(path).locate(inside)):  # a name, however odd
        return Location(path, inside), named, ()
    above, pattern = _steps(inside.strip("/").split("/"))
    return Location(path, "/".join(["", *above])), named, pattern


def compare(actual_text: str, expected_text: str, given: Tolerance, first: bool = False) -> Comparisons:
    with Files() as files, files.blaming_changes():
        actual, *actual_patterns = _split(files, actual_text)
        expected, *expected_patterns = _split(files, expected_text)
        patterns = []
        for ours, theirs in zip(actual_patterns, expected_patterns, strict=True):
            if ours and theirs and ours != theirs:
                raise InputError(
                    f"{'/'.join(ours)} and {'/'.join(theirs)} are different patterns. Give the same, or only one"
                )
            patterns.append(theirs or ours)
        named, scope = Scope(patterns[0]), Scope(patterns[1], first)
        are_folders = (
            side.path.is_dir() and not (side.inside and files.file(side.path).locate(side.inside))
            for side in (actual, expected)
        )
        if all(are_folders):
            found = _folders(actual, expected, given, scope, named)
        elif named.pattern:
            raise InputError(f"{'/'.join(named.pattern)} is a pattern of files, so both sides must lie in folders")
        else:
            found = Comparisons([compare_containers(files.container(actual), files.container(expected), given, scope)])
    if not any(comparison.tensors for comparison in found.files):
        raise InputError(f"{expected_text} holds no tensor, so there is nothing to compare")
    return found
