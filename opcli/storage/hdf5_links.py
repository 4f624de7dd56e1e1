"""The other files behind an HDF5 dataset.

HDF5 gives fill values for a source of a virtual dataset that it cannot open, whatever the reason, and says nothing.
So each source is opened here first, and held open. The library then shares that file, and cannot fail to open it.
"""

import contextlib
import errno
import glob
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
from h5py import h5i, h5l, h5s

from opcli.errors import InputError
from opcli.storage.raw import LocalBytes
from opcli.storage.versions import Version

DEEPEST = 16  # as many links as HDF5 follows
SPARE_DESCRIPTORS = 48  # that the rest of the run may need, and HDF5 to find out that it has a file open already
NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524  # the last is Lustre's and NFS's ENOTSUPP
CACHE = 4 << 20  # bytes of chunks for each dataset that h5py reads


def open_local(path: Path) -> Any:
    try:
        return h5py.File(path, "r", rdcc_nbytes=CACHE)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        return h5py.File(path, "r", rdcc_nbytes=CACHE, locking=False)  # a write under the run is noticed all the same


def bytes_of(member: Any) -> LocalBytes:
    """The file that HDF5 has open for a member, whatever has its name by now."""
    file = h5i.get_file_id(member)
    return LocalBytes(Version(Path(os.fsdecode(file.name)), os.dup(file.get_vfd_handle())))


def refuse_dangling(group: Any, name: bytes, label: str) -> None:
    target = group.id.links.get_val(name)
    target = b":".join(target) if isinstance(target, tuple) else target
    raise InputError(f"{label} is a dangling link: its source {os.fsdecode(target)} is missing or cannot be opened")


def _candidates(name: str, holder: Any, prefix_variable: str) -> list[Path]:
    """Where a file that `holder` refers to may be, in HDF5's order of search."""
    own = Path(holder.file.filename)
    path = Path(name)
    if name == ".":
        return [own]
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(own.parent)).split(":")
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent]
    return [path, *(folder / path.name for folder in folders)] if path.is_absolute() else [f / path for f in folders]


def _find(name: str, holder: Any, prefix_variable: str) -> Path | None:
    return next((path for path in _candidates(name, holder, prefix_variable) if path.is_file()), None)


def files_along(group: Any, path: bytes, depth: int = 0) -> set[Version]:
    """The other files that the links on the way to `path` pass through."""
    files = set[Version]()
    here = group.file if path.startswith(b"/") else group
    for step in filter(None, path.split(b"/") if depth < DEEPEST else ()):
        kind = here.id.links.get_info(step).type if step != b"." else h5l.TYPE_HARD
        if kind == h5l.TYPE_SOFT:
            files |= files_along(here, here.id.links.get_val(step), depth + 1)
        elif kind == h5l.TYPE_EXTERNAL:
            name, inside = here.id.links.get_val(step)
            if found := _find(os.fsdecode(name), here, "HDF5_EXT_PREFIX"):
                with open_local(found) as other:
                    files |= {Version(found), *files_along(other, inside, depth + 1)}
        here = here[step]
    return files


def _unlimited(space: Any) -> tuple[int, int, int, int] | None:
    """For a selection that goes on for ever: its axis, start, stride and block along that axis."""
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    axes = enumerate(zip(*space.get_regular_hyperslab(), strict=True))
    return next(
        (
            (axis, start, stride, block)
            for axis, (start, stride, count, block) in axes
            if h5s.UNLIMITED in (count, block)
        ),
        None,
    )


def _selected(along: tuple[int, int, int, int], shape: tuple[int, ...]) -> int:
    """How many positions of its axis an unlimited selection takes in this shape."""
    axis, start, stride, block = along
    size = max(shape[axis] - start, 0)
    return size if block == h5s.UNLIMITED else size // stride * block + min(size % stride, block)


def _is_short(dataset: Any, mapping: Any, part: Any) -> bool:
    virtual = _unlimited(mapping.vspace)
    source = _unlimited(mapping.src_space)
    if mapping.src_space.get_select_type() == h5s.SEL_ALL:
        block = mapping.vspace.get_regular_hyperslab() if virtual else None
        wanted = mapping.vspace.get_select_npoints() if block is None else _block_size(*block[2:])
        return bool(part.size < wanted)
    if source:
        starts, strides, counts, blocks = mapping.src_space.get_regular_hyperslab()
        ends = [
            start + stride * (count - 1) + block - 1
            for start, stride, count, block in zip(starts, strides, counts, blocks, strict=True)
        ]
        ends[source[0]] = -1
    else:
        ends = list((mapping.src_space.get_select_bounds() or ((), ()))[1])
    is_behind = bool(virtual and source and _selected(source, part.shape) < _selected(virtual, dataset.shape))
    return is_behind or any(size <= end for size, end in zip(part.shape, ends, strict=False))


def _block_size(counts: tuple[int, ...], blocks: tuple[int, ...]) -> int:
    return math.prod(blocks) * math.prod(count for count in counts if count != h5s.UNLIMITED)


def _names(dataset: Any, mapping: Any, label: str) -> Iterator[tuple[str, str]]:
    """Each file and dataset of a mapping. In a pattern, `%b` stands for the number of a block."""

    def spelt(pattern: str, block: object) -> str:
        return "%".join(part.replace("%b", str(block)) for part in pattern.split("%%"))

    patterns = mapping.file_name, mapping.dset_name
    if (spelt(patterns[0], 0), spelt(patterns[1], 0)) == (spelt(patterns[0], 1), spelt(patterns[1], 1)):
        yield spelt(patterns[0], 0), spelt(patterns[1], 0)
        return
    along = _unlimited(mapping.vspace)
    assert along
    count = -(-_selected(along, dataset.shape) // along[3])
    yield from ((spelt(patterns[0], block), spelt(patterns[1], block)) for block in range(count))
    # HDF5 ends the dataset before the first source that it cannot open, so there must be none from there on.
    found = {
        path
        for place in _candidates(spelt(patterns[0], "\0"), dataset, "HDF5_VDS_PREFIX")
        for path in glob.glob(glob.escape(str(place)).replace("\0", "[0-9]*"))
    }
    in_files = spelt(patterns[0], 0) != spelt(patterns[0], 1)
    for block in range(count, count + max(len(found), 64) + 1):
        name = spelt(patterns[0], block)
        path = spelt(patterns[1], block)
        if (file := _find(name, dataset, "HDF5_VDS_PREFIX")) and (in_files or _holds(file, path)):
            lost = ":".join(spelt(pattern, count) for pattern in patterns)
            raise InputError(
                f"{label} is a virtual dataset, and its source {lost} is missing or cannot be "
                "opened, so HDF5 would end it there"
            )


def _holds(file: Path, path: str) -> bool:
    with open_local(file) as other:
        return path in other


def _virtual_source(
    dataset: Any, mapping: Any, name: str, path: str, label: str, held: list[Any], depth: int
) -> set[Version]:
    source = f"{label} is a virtual dataset, and its source {name}:{path}"
    if (found := _find(name, dataset, "HDF5_VDS_PREFIX")) is None:
        raise InputError(f"{source} is missing")
    try:
        version = Version(found)
        file = dataset.file if name == "." else open_local(found)
        held.append(part := file[path])
        if _is_short(dataset, mapping, part):
            raise InputError(f"{source} is cut short: its shape is only {list(part.shape)}")
        return {version, *files_along(file, path.encode()), *files_behind(part, label, held, depth + 1)}
    except (KeyError, OSError) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise _too_many(label) from error
        raise InputError(f"{source} is missing, damaged or open for writing") from error


def _too_many(label: str) -> InputError:
    return InputError(
        f"{label} is a virtual dataset with more sources than this process may have open. Raise `ulimit -n`"
    )


def files_behind(dataset: Any, label: str, held: list[Any], depth: int = 0) -> set[Version]:
    """The other files that hold the dataset's values, each checked. `held` gets what must stay open."""
    if depth > DEEPEST:
        raise InputError(f"{label} is a virtual dataset that is its own source")
    files = set[Version]()
    if depth == 0:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
        for name, path in _names(dataset, mapping, label):
            files |= _virtual_source(dataset, mapping, name, path, label, held, depth)
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        used = min(size, left)
        if not os.path.isfile(name) or os.path.getsize(name) < offset + used:
            raise InputError(f"{label} keeps its values in {name}, which is missing or cut short")
        files.add(Version(Path(name)))
        left -= used
    if depth == 0:
        with contextlib.ExitStack() as stack:
            try:
                for _ in range(SPARE_DESCRIPTORS):
                    stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            except OSError as error:
                held.clear()
                raise _too_many(label) from error
    return files
