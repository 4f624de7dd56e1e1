"""Checkpoints of `torch.save` and `paddle.save`, read with no framework.

    Paddle            one pickle, with NumPy arrays inside it
    PyTorch           a ZIP of NAME/data.pkl, and of NAME/data/KEY for each storage
    PyTorch, to 1.5   pickles of a magic number, a version, the system, the object and the storages' keys;
                      then each storage: its entries as an int64, and its data

Dictionaries and lists are groups, and plain numbers and text are attributes.
"""

import codecs
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from opcli.errors import InputError, NotNumbers, UnknownFormat
from opcli.host import DType, is_bfloat16, named_dtype
from opcli.storage import pickles
from opcli.storage.container import Container, OneTensor, require_scalar
from opcli.storage.pickles import Machine, Name, Span, text_of
from opcli.storage.raw import Bytes, Fortran, LocalBytes, Part, Raw, is_transposed
from opcli.storage.scratch import Scratch
from opcli.storage.source import RAGGED, WINDOW, ArraySource, Source, SparseRows, as_bfloat16, check_type
from opcli.storage.stand_ins import (
    NAMES,
    Latin1,
    NumpyArray,
    SparseTensor,
    Storage,
    TorchTensor,
    Unreadable,
    sizes_of,
    storage_of,
)
from opcli.storage.strided import view_of
from opcli.storage.versions import Version
from opcli.storage.zips import Archive

TORCH_MAGIC = 0x1950A86A20F9469CFC6C
DEEPEST = 64  # levels of dictionaries and lists
MOST_MEMBERS = 4_000_000  # with those of a shared dictionary or list counted at each use
NODE_COST = 8  # members that take as much memory as a group
PADDLE_NAMES = "StructuredToParameterName@@"
PADDLE_SLICES = "UnpackBigParamInfor@@"
TENSORS = TorchTensor, NumpyArray, SparseTensor, Unreadable
ITEMSIZES = {"complex64": 8, "complex128": 16, "qint8": 1, "quint8": 1, "qint32": 4}


class Numbers(NamedTuple):
    """Nested lists of plain numbers, which are a tensor."""

    values: Any


class Joined(NamedTuple):
    """An array that Paddle has cut into flat slices."""

    shape: tuple[int, ...]
    slices: list[Any]


class Node(NamedTuple):
    members: dict[str, Any]
    """Tensors, and a `Node` for each group."""
    attributes: dict[str, Any]


def _leaf(value: Any) -> Any:
    """A value that holds no others, as a tensor's record or as an attribute."""
    if isinstance(value, Name):
        return value.text
    if isinstance(value, Latin1):
        return _leaf(value.text)
    if isinstance(value, Span):
        return text if isinstance(text := text_of(value), str) else f"({value.size:,} bytes)"
    is_known = value is None or isinstance(value, (str, int, float, Joined, *TENSORS))
    return value if is_known else Unreadable("a storage or a type")


class _Tree:
    """Turns a pickle's object into nodes. It may hold itself, or the same list any number of times."""

    def __init__(self) -> None:
        self._left = MOST_MEMBERS

    def build(self, value: Any, depth: int = 0) -> Any:
        if type(value) not in (dict, list, tuple):
            return _leaf(value)
        self._left -= len(value) + (NODE_COST if type(value) is dict else 1)
        if depth > DEEPEST or self._left < 0:
            problem = f"more than {DEEPEST} levels" if depth > DEEPEST else f"more than {MOST_MEMBERS:,} members"
            raise pickles.TooLarge(f"its dictionaries and lists have {problem}, or hold themselves")
        if type(value) is dict:
            return self._node({name: self.build(item, depth + 1) for name, item in _rejoined(value).items()})
        items = [self.build(item, depth + 1) for item in value]
        if all(isinstance(item, int | float | Numbers) for item in items):
            return Numbers([item.values if isinstance(item, Numbers) else item for item in items])
        if all(item is None or isinstance(item, str | int | float) for item in items):
            return items
        if type(value) is tuple and [type(item) for item in items] == [str, NumpyArray]:  # Paddle's name and values
            return items[1]
        self._left -= NODE_COST + len(items)
        return self._node({str(at): item for at, item in enumerate(items)})

    @staticmethod
    def _node(items: dict[str, Any]) -> Node:
        node = Node({}, {})
        for name, item in items.items():
            if isinstance(item, (Node, Numbers, Joined, *TENSORS)):
                node.members[name] = item
            elif item is not None:
                node.attributes[name] = item
        return node


def _rejoined(items: dict[str, Any]) -> dict[str, Any]:
    """Without Paddle's notes, and with each array that it has cut up in one piece."""
    if PADDLE_NAMES not in items and PADDLE_SLICES not in items:
        return items
    items = {name: item for name, item in items.items() if name != PADDLE_NAMES}
    for name, note in items.pop(PADDLE_SLICES, {}).items():
        items[name] = Joined(sizes_of(note["OriginShape"]), [items.pop(text_of(part)) for part in note["slices"]])
    return items


def _decode_latin1(text: str | Span, label: str) -> Bytes:
    scratch = Scratch(label)
    if isinstance(text, str):
        scratch.append(text.encode("latin1"))
        return scratch
    decoder = codecs.getincrementaldecoder("utf-8")()
    for at in range(0, text.size, WINDOW):
        size = min(text.size - at, WINDOW)
        part = decoder.decode(text.data.view(text.offset + at, size).tobytes(), at + size == text.size)
        scratch.append(part.encode("latin1"))
    return scratch


def _numpy_array(array: NumpyArray, label: str) -> Source:
    if array.kind is None:
        raise ValueError("an array has no values")
    check_type(label, dtype := array.kind.dtype())
    payload = array.payload
    if isinstance(payload, Latin1):
        data = _decode_latin1(payload.text, label)
    elif isinstance(payload, Span) and not payload.is_text:
        data = Part(payload.data, payload.offset, payload.size)
    else:
        raise ValueError("an array's values are not bytes")
    if math.prod(array.shape) * dtype.itemsize != data.size or math.prod(filter(None, array.shape)) >= 2**60:
        raise ValueError(f"{data.size:,} bytes do not have the shape {list(array.shape)}")
    if is_transposed(array.shape, array.is_fortran):
        return Fortran(Raw(label, array.shape[::-1], dtype, data, 0))
    return Raw(label, array.shape, dtype, data, 0)


def _joined(array: Joined, label: str) -> Source:
    scratch = Scratch(label)
    slices = [_numpy_array(each, label) for each in array.slices]
    for each in slices:
        for _, values in each.windows():
            scratch.append(values)
    if len({each.dtype for each in slices}) != 1 or sum(each.rows for each in slices) != math.prod(array.shape):
        raise ValueError("its slices do not make up its shape")
    return Raw(label, array.shape, slices[0].dtype, scratch, 0)


def _numbers(numbers: Numbers, label: str) -> Source:
    try:
        return ArraySource(label, np.array(numbers.values))
    except ValueError as error:
        raise NotNumbers(f"{label} {RAGGED}") from error


class Storages(NamedTuple):
    """Where the bytes of PyTorch's storages lie."""

    bytes_of: Callable[[str], Bytes]
    is_big_endian: bool = False

    def _dtype(self, name: str) -> DType:
        if not self.is_big_endian:
            return named_dtype(name)
        return np.dtype("u2" if name == "bfloat16" else name).newbyteorder(">")

    def tensor(self, tensor: TorchTensor, label: str) -> Source:
        data = self.bytes_of(tensor.storage.key)
        if data.size != _size_of(tensor.storage):
            raise ValueError(f"its storage holds {data.size:,} bytes, not {_size_of(tensor.storage):,}")
        source = view_of(label, data, self._dtype(tensor.dtype), tensor.offset, tensor.shape, tensor.strides)
        return as_bfloat16(source) if tensor.dtype == "bfloat16" and not is_bfloat16(source.dtype) else source

    def sparse(self, tensor: SparseTensor, label: str) -> Source:
        """One sparse axis makes it row-sparse, as an embedding's gradient is."""
        if tensor.indices.shape[:1] != (1,) or not tensor.shape:
            raise NotNumbers(f"{label} is sparse along several axes. Save it with .to_dense()")
        values = self.tensor(tensor.values, label)
        rows = self.tensor(tensor.indices, f"{label}: its rows")
        if values.shape != (rows.width, *tensor.shape[1:]):
            raise ValueError("its values and indices do not fit its shape")
        values.sparse = SparseRows(rows, tensor.shape[0])
        return values


def _size_of(storage: Storage) -> int:
    return storage.count * (ITEMSIZES.get(storage.dtype) or named_dtype(storage.dtype).itemsize)


class Checkpoint(Container):
    def __init__(self, node: Node, label: str, version: Version | None, storages: Storages) -> None:
        super().__init__(label, version)
        self._node = node
        self._storages = storages

    def names(self) -> list[str]:
        return list(self._node.members)

    def __contains__(self, name: str) -> bool:
        return name in self._node.members

    def is_ordered(self) -> bool:
        return True

    def is_group(self, name: str) -> bool:
        return isinstance(self._node.members[name], Node)

    def why_not_dense(self, name: str) -> str:
        is_list = self.is_group(name) and "0" in self._node.members[name].members
        return "is a list, and one tensor is wanted. Stack it, or concatenate it and add its offsets" if is_list else ""

    def _child(self, name: str) -> Container:
        return Checkpoint(self._node.members[name], self.label_of_group(name), self.version, self._storages)

    def attributes(self) -> list[str]:
        return list(self._node.attributes)

    def attribute(self, name: str) -> Any:
        return self._node.attributes[name]

    def _open(self, name: str) -> Source:
        member = self._node.members[name]
        label = self.label_of(name)
        if isinstance(member, TorchTensor):
            return self._storages.tensor(member, label)
        if isinstance(member, SparseTensor):
            return self._storages.sparse(member, label)
        if isinstance(member, NumpyArray):
            return _numpy_array(member, label)
        if isinstance(member, Joined):
            return _joined(member, label)
        if isinstance(member, Numbers):
            return _numbers(member, label)
        if isinstance(member, Node):
            raise NotNumbers(f"{label} {self.why_not_dense(name) or 'is a group, and a tensor is wanted'}", text=True)
        raise NotNumbers(f"{label} is {member.what}, which opcli does not read. Save it as a dense tensor of floats")

    def _value(self, name: str) -> Any:
        source = self.tensor(name)
        require_scalar(source.label, source.shape)
        value = source.whole()
        source.verify()
        return value


@contextmanager
def _unpickling(label: str, may_hold_tensors: Callable[[], bool] = lambda: True) -> Iterator[None]:
    try:
        yield
    except pickles.ForeignName as name:
        raise UnknownFormat(
            f"{label} is a pickle that names {name}, and opcli imports and calls nothing that a file names. Save "
            "tensors, numbers and text in plain dictionaries, as a model's state_dict() is",
            may_hold_tensors(),
        ) from None
    except pickles.TooLarge as problem:
        raise InputError(f"{label} is not read: {problem}") from None


def _read_zip(data: LocalBytes, label: str) -> tuple[Any, Storages]:
    archive = Archive(data)
    members = {info.filename: info for info in archive.zip.infolist()}
    folder = min((name for name in members if name.endswith("/data.pkl")), key=len).removesuffix("data.pkl")
    has_checksums = members[f"{folder}data.pkl"].CRC != 0  # PyTorch can be told to leave them out

    @cache
    def member(name: str) -> Bytes:
        info = members.get(folder + name)
        if info is None or not archive.can_hold(info):
            raise ValueError(f"its member {name} is missing or cut short")
        if info.compress_type == zipfile.ZIP_STORED and not has_checksums:
            return archive.unchecked(info)
        return archive.member(info, f"{label}: its member {name}")

    def may_hold_tensors() -> bool:
        has_storages = any(name.startswith(f"{folder}data/") for name in members)
        return has_storages or pickle.size > WINDOW or b"numpy" in pickle.view(0, pickle.size).tobytes()

    pickle = member("data.pkl")
    pickle.verify()
    with _unpickling(label, may_hold_tensors):
        value = Machine(pickle, NAMES, storage_of).load()
    is_big_endian = f"{folder}byteorder" in members and Span(member("byteorder"), 0, 3).head(3) == b"big"
    return value, Storages(lambda key: member(f"data/{key}"), is_big_endian)


def _read_pickles(data: LocalBytes) -> tuple[Any, Storages]:
    sizes: dict[str, Storage] = {}
    parts: dict[str, Bytes] = {}

    def note(persistent_id: Any) -> Storage:
        storage = storage_of(persistent_id)
        sizes.setdefault(storage.key, storage)
        return storage

    machine = Machine(data, NAMES, note)
    value = machine.load()
    keys = []
    if type(value) is int and value == TORCH_MAGIC:
        _, _, value, keys = (machine.load() for _ in range(4))
    position = machine.position
    for key in map(pickles.key_of, keys):
        if key not in sizes or key in parts:
            raise ValueError("it lists a storage that no tensor uses")
        parts[key] = Part(data, position + 8, _size_of(sizes[key]))
        if int.from_bytes(data.view(position, 8).tobytes(), "little") != sizes[key].count:
            raise ValueError("a storage has another size than its tensors say")
        position += 8 + parts[key].size
    if parts.keys() != sizes.keys():
        raise ValueError("a storage is missing")
    if position != data.size:
        raise ValueError(f"{data.size - position:,} bytes follow its end, as if several pickles were saved into it")
    return value, Storages(parts.__getitem__)


def open_file(data: LocalBytes, label: str) -> Container:
    with _unpickling(label):
        value, storages = _read_zip(data, label) if data.view(0, 2).tobytes() == b"PK" else _read_pickles(data)
        root = _Tree().build(value)
    if isinstance(root, Node):
        return Checkpoint(root, label, data.version, storages)
    if not isinstance(root, (Numbers, *TENSORS)):
        raise UnknownFormat(f"{label} is a pickle that holds no tensor")
    name = PurePath(label).stem
    source = Checkpoint(Node({name: root}, {}), label, data.version, storages).tensor(name)
    source.label = label
    return OneTensor(label, data.version, name, source)
