"""HDF5 files and groups, MATLAB v7.3 and netCDF-4 among them."""

import errno
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p

from opcli.errors import InputError, NotNumbers
from opcli.host import plain
from opcli.host.forks import cached_property
from opcli.storage import hdf5_links, netcdf
from opcli.storage.container import Container, Values, require_scalar
from opcli.storage.hdf5_datasets import is_plain_bitfield, open_dataset
from opcli.storage.raw import Bytes, LocalBytes
from opcli.storage.source import ArraySource, Source, reading

MATLAB_TYPES = {"single": "f4", "double": "f8", "logical": "u1"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
TEXTS = 4096  # rows of text that are read at a time
MATLAB_OWN = "#refs#", "#subsystem#"  # the groups in which it keeps the contents of cells
SPARSE_PARTS = {"data", "indices", "indptr"}, {"data", "ir", "jc"}, {"data", "row", "col"}
SPARSE_MATRIX = (
    "is a sparse matrix that is stored as a group, and a dense tensor is wanted. "
    "Save it with .toarray(), or MATLAB's full()"
)


def open_file(data: Bytes, label: str) -> "Group":
    if not isinstance(data, LocalBytes):
        from opcli.storage.remote_file import RemoteFile

        file = h5py.File(reader := RemoteFile(data), "r", rdcc_nbytes=0)
        return Group(file, label, data, reader=reader)
    assert data.version
    try:
        file = hdf5_links.open_local(data.version.path)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EWOULDBLOCK) or "already open for write" in str(error):
            raise InputError(
                f"{label} is still open for writing, and locked by the program that writes it. "
                "Close it there. If that program has died, `h5clear -s` repairs the file"
            ) from error
        raise
    data.version.require(os.fstat(file.id.get_vfd_handle()))  # the library opened it by its name, a moment later
    return Group(file, label, data)


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _decoded(name: str | bytes) -> str:
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name


def _attribute(attrs: Any, name: bytes) -> Any:
    attribute = attrs.get_id(name)
    if attribute.shape is None or not is_plain_bitfield(attribute.get_type()):
        return attrs[name]
    values = np.empty(attribute.shape, attribute.dtype)
    attribute.read(values, attribute.get_type())
    return values


class Group(Container):
    def __init__(self, group: Any, label: str, data: Bytes, parent: "Group | None" = None, reader: Any = None) -> None:
        """`data` is the file that holds it, and `reader` the file object through which h5py reads a remote one."""
        super().__init__(label, parent.version if parent else data.version)
        self._file = None if parent else group
        self._group = group if parent else group["/"]
        self._data = data
        self.parent = parent
        self._reader = reader
        self._is_group: dict[str, bool] = {}
        self._linked: set[Any] = parent._linked.copy() if parent else set()
        """The files that the links on the way to it pass through."""

    @cached_property
    def _links(self) -> dict[str, bool]:
        """Each member, and whether its link is a plain one."""
        links: dict[str, bool] = {}
        with reading(self.label):
            index = h5py.h5.INDEX_CRT_ORDER if self.is_ordered() else h5py.h5.INDEX_NAME
            self._group.id.links.iterate(
                lambda name, info: links.__setitem__(_decoded(name), info.type == h5l.TYPE_HARD),
                info=True,
                idx_type=index,
            )
            if len(links) != len(self._group):
                raise ValueError("not all of its members can be listed")
        return {name: is_plain for name, is_plain in links.items() if name not in MATLAB_OWN}

    def names(self) -> list[str]:
        return list(self._links)

    def is_ordered(self) -> bool:
        with reading(self.label):
            return bool(self._group.id.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED)

    def is_group(self, name: str) -> bool:
        if name not in self._is_group:
            with reading(self.label_of(name)):
                if self._links[name]:
                    self._is_group[name] = h5g.get_objinfo(self._group.id, _encoded(name)).type == h5g.GROUP
                else:
                    try:
                        self._is_group[name] = isinstance(self._member(name), h5g.GroupID)
                    except InputError:  # a dangling link is refused only if it is wanted
                        self._is_group[name] = False
        return self._is_group[name]

    def why_not_dense(self, name: str) -> str:
        if not self.is_group(name):
            return ""
        group = self.group(name)
        is_sparse = "MATLAB_sparse" in group.attributes() or any(parts <= set(group.names()) for parts in SPARSE_PARTS)
        return SPARSE_MATRIX if is_sparse else ""

    def identity(self) -> int:
        return hash(self._group)

    def _holder(self, name: str, member: Any) -> tuple[Bytes, set[Any]]:
        """The file in which a member lies, and those that lead to it."""
        if self._links[name] or self._reader:
            return self._data, self._linked
        data = hdf5_links.bytes_of(member)
        return data, {*self._linked, data.version, *hdf5_links.files_along(self._group, _encoded(name))}

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def _child(self, name: str) -> "Group":
        label = self.label_of_group(name)
        with reading(label):
            member = self._member(name)
            data, linked = self._holder(name, member)
            child = Group(h5py.Group(member), label, data, self, self._reader)
        child._linked |= linked
        return child

    @cached_property
    def _attributes(self) -> list[str]:
        with reading(self.label):
            return list(map(_decoded, self._group.attrs))

    def attributes(self) -> list[str]:
        return self._attributes

    def attribute(self, name: str) -> Any:
        with reading(f"{self.label}: the attribute {name}"):
            try:
                return plain(_attribute(self._group.attrs, _encoded(name)))
            except TypeError as error:
                raise NotNumbers(f"{self.label}: the attribute {name} has a type that opcli does not read") from error

    def _member(self, name: str) -> Any:
        if self._links[name]:
            return h5o.open(self._group.id, _encoded(name))
        if self._reader and self._group.id.links.get_info(_encoded(name)).type == h5l.TYPE_EXTERNAL:
            raise InputError(f"{self.label_of(name)} is a link to another file, which a remote shard may not hold")
        try:
            return h5o.open(self._group.id, _encoded(name))
        except (KeyError, RuntimeError, OSError):
            hdf5_links.refuse_dangling(self._group, _encoded(name), self.label_of(name))
            raise

    def _open(self, name: str) -> Source:
        dataset = self._member(name)
        label = self.label_of(name)
        if reason := self.why_not_dense(name):
            raise NotNumbers(f"{label} {reason}")
        if not isinstance(dataset, h5d.DatasetID) or dataset.shape is None:
            raise NotNumbers(
                f"{label} is a group, a named type or an empty dataspace, and a tensor is wanted", text=True
            )
        attrs = h5py.Dataset(dataset).attrs if h5a.get_num_attrs(dataset) else {}
        matlab = plain(attrs.get("MATLAB_class"))
        if matlab and matlab not in MATLAB_TYPES and dataset.dtype.kind != "O":
            raise NotNumbers(f"{label} is a MATLAB {matlab}, not a numeric array", text=matlab == "char")
        if matlab in MATLAB_TYPES and attrs.get("MATLAB_empty"):  # an empty array is stored as its shape
            shape = [int(size) for size in h5py.Dataset(dataset)[()].ravel()]
            return ArraySource(label, np.empty(0, MATLAB_TYPES[matlab]).reshape(shape))
        data, linked = self._holder(name, dataset)
        source = open_dataset(dataset, label, bool(matlab), data, self._reader)
        source.files |= linked
        source.lod = [
            ArraySource(f"{label}'s attribute {key}", np.asarray(attrs[key]))
            for key in attrs
            if _decoded(key).lower() == "lod"
        ][:1]
        return netcdf.unpacked(source, attrs)

    def values(self, name: str) -> Values:
        with reading(label := self.label_of(name)):
            dataset = h5py.Dataset(self._member(name))
        if not (dataset.shape and h5py.check_string_dtype(dataset.dtype)):
            return super().values(name)

        def batches() -> Iterator[Any]:
            for start in range(0, max(len(dataset), 1), TEXTS):
                with reading(label):
                    yield dataset.asstr("utf-8")[start : start + TEXTS]

        return Values(len(dataset), batches)

    def _value(self, name: str) -> Any:
        dataset = h5py.Dataset(self._member(name))
        if plain(dataset.attrs.get("MATLAB_class")) == "char" and dataset.size < 1024:
            return dataset[()].astype("<u2").tobytes().decode("utf-16-le")
        require_scalar(self.label_of(name), dataset.shape)
        return self.tensor(name).whole() if is_plain_bitfield(dataset.id.get_type()) else dataset[()]

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()
