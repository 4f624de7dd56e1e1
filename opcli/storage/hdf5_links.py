"""The other files behind an HDF5 dataset. HDF5 reads zeros where one is missing, so they are looked for here."""

import os
from pathlib import Path
from typing import Any

import h5py

from opcli.errors import InputError

DEEPEST = 16  # as many links as HDF5 follows


def refuse_dangling(group: Any, name: str, label: str) -> None:
    link = group.get(name, getlink=True)
    if isinstance(link, h5py.SoftLink | h5py.ExternalLink):
        target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
        raise InputError(f"{label} is a dangling link: its source {target} is missing or cannot be opened")


def _find(name: str, holder: Any, prefix_variable: str) -> Path | None:
    """A file that `holder` refers to, in HDF5's order of search."""
    own, path = Path(holder.file.filename), Path(name)
    if name == ".":
        return own
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(own.parent)).split(":")
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent]
    candidates = (
        [path, *(folder / path.name for folder in folders)] if path.is_absolute() else [f / path for f in folders]
    )
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def files_along(group: Any, path: str, depth: int = 0) -> set[Path]:
    """The files that the links on the way to `path` pass through."""
    files, here = {Path(group.file.filename)}, group.file if path.startswith("/") else group
    for step in filter(None, path.split("/") if depth < DEEPEST else ()):
        link = here.get(step, getlink=True) if step != "." else None
        if isinstance(link, h5py.SoftLink):
            files |= files_along(here, link.path, depth + 1)
        elif isinstance(link, h5py.ExternalLink) and (found := _find(link.filename, here, "HDF5_EXT_PREFIX")):
            with h5py.File(found, "r") as other:
                files |= files_along(other, link.path, depth + 1)
        here = here[step]
    return files


def _virtual_source(dataset: Any, mapping: Any, label: str, depth: int) -> set[Path]:
    name = mapping.file_name.replace("%%", "%")
    missing = f"{label} is a virtual dataset, and its source {name}:{mapping.dset_name}"
    found = _find(name, dataset, "HDF5_VDS_PREFIX")
    if found is None:
        raise InputError(f"{missing} is missing")
    try:
        with h5py.File(found, "r") as other:
            part = other[mapping.dset_name]
            if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
                short = part.size < mapping.vspace.get_select_npoints()
            else:
                ends = (mapping.src_space.get_select_bounds() or ((), ()))[1]
                short = any(size <= end < 2**63 for size, end in zip(part.shape, ends, strict=False))
            if short:
                raise InputError(f"{missing} is cut short: its shape is only {list(part.shape)}")
            return files_along(other, mapping.dset_name) | files_behind(part, label, depth + 1)
    except (KeyError, OSError) as error:
        raise InputError(f"{missing} is missing, damaged or open for writing") from error


def files_behind(dataset: Any, label: str, depth: int = 0) -> set[Path]:
    """The files that hold the dataset's values, each checked to be there."""
    if depth > DEEPEST:
        raise InputError(f"{label} is a virtual dataset that is its own source")
    files = {Path(dataset.file.filename)}
    for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
        if "%b" not in mapping.file_name + mapping.dset_name:  # a pattern's extent follows the sources that exist
            files |= _virtual_source(dataset, mapping, label, depth)
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        used = min(size, left)
        if not os.path.isfile(name) or os.path.getsize(name) < offset + used:
            raise InputError(f"{label} keeps its values in {name}, which is missing or cut short")
        files.add(Path(name))
        left -= used
    return files
