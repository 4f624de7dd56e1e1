"""The names that a checkpoint of PyTorch or Paddle may use, each with the inert record that is built in its place."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opcli.host import DType
from opcli.storage.pickles import ForeignName, Name, Span, Stateful, key_of, text_of

MOST_AXES = 32
STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
}
READ_TYPES = "bool bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
OTHER_TYPES = (
    *("complex32", "complex64", "complex128", "qint8", "quint8", "qint32", "float4_e2m1fn_x2"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)
STORAGE_TYPES = {f"torch.{name}Storage": dtype for name, dtype in STORAGES.items()}
STORAGE_TYPES["torch.storage.UntypedStorage"] = "uint8"


@dataclass(frozen=True)
class Storage:
    """A buffer that PyTorch's tensors share. Its bytes lie outside the pickle."""

    key: str
    dtype: str
    count: int


@dataclass(frozen=True)
class TorchTensor:
    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Like the offset, in entries."""


@dataclass(frozen=True)
class SparseTensor:
    """A tensor in PyTorch's COO layout."""

    indices: TorchTensor
    values: TorchTensor
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Unreadable:
    """A tensor that is refused if it is used."""

    what: str


@dataclass(frozen=True)
class Latin1:
    """Bytes that protocol 2 has written as text, with a character for each."""

    text: str | Span


class NumpyType(Stateful):
    def __init__(self, code: Any, *flags: Any) -> None:
        self._code = text_of(code)
        self._order = "="
        if not isinstance(self._code, str):
            raise TypeError

    def set_state(self, state: Any) -> None:
        if type(state) is not tuple or text_of(state[1]) not in ("<", ">", "|", "="):
            raise ValueError("an array's type has no byte order")
        self._order = text_of(state[1])

    def dtype(self) -> DType:
        """The type, or `object` if it is not a plain one."""
        is_plain = re.fullmatch(r"b1|[iu][1248]|f(2|4|8|16)|c(8|16)|[SUV]\d{1,4}", self._code)
        return np.dtype(self._order + self._code if is_plain else object)


class NumpyArray(Stateful):
    kind: NumpyType | None = None
    """None until its state is set."""

    def fill(self, payload: Any, kind: Any, shape: Any, order: Any = "C", *axes: Any) -> "NumpyArray | Unreadable":
        if not isinstance(kind, NumpyType):
            raise ValueError("an array has no type")
        self.payload = payload
        self.kind = kind
        self.shape = sizes_of(shape)
        self.is_fortran = order == "F"
        return self if order in ("C", "F") else Unreadable("an array whose axes are permuted in memory")

    def set_state(self, state: Any) -> None:
        if type(state) is not tuple or len(state) != 5:
            raise ValueError("an array's state is not NumPy's")
        _, shape, kind, is_fortran, payload = state
        self.fill(payload, kind, shape, "F" if is_fortran else "C")


def sizes_of(sizes: Any) -> tuple[int, ...]:
    is_short = type(sizes) in (tuple, list) and len(sizes) <= MOST_AXES
    if not (is_short and all(type(size) is int and 0 <= size < 2**63 for size in sizes)):
        raise ValueError("a tensor's sizes are not whole numbers of 0 or more")
    return tuple(sizes)


def storage_of(persistent_id: Any) -> Storage:
    """From ("storage", its class, its key, its device, its entries). The old format adds a view, which is None."""
    if type(persistent_id) is not tuple or len(persistent_id) < 5 or text_of(persistent_id[0]) != "storage":
        if type(persistent_id) is tuple and len(persistent_id) > 1 and isinstance(persistent_id[1], Name):
            raise ForeignName(persistent_id[1].text)
        raise ValueError("its pickle refers to something that is no storage")
    _, kind, key, _, count, *view = persistent_id[:6]
    if not isinstance(kind, Name) or kind.text not in STORAGE_TYPES or view not in ([], [None]):
        raise ValueError("its pickle has a storage of no known kind")
    return Storage(key_of(key), STORAGE_TYPES[kind.text], sizes_of([count])[0])


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, flags: Any = None, dtype: Any = None) -> Any:
    if not isinstance(storage, Storage) or len(sizes_of(shape)) != len(sizes_of(strides)):
        raise TypeError
    if type(flags) is dict and any(flags.values()):
        return Unreadable("a negated or conjugated view")
    name = storage.dtype if dtype is None else dtype.text.removeprefix("torch.") if isinstance(dtype, Name) else ""
    if name not in READ_TYPES:
        return Unreadable(f"a tensor of {name or 'no type'}")
    return TorchTensor(storage, name, sizes_of([offset])[0], tuple(shape), tuple(strides))


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, tracked: Any, hooks: Any, flags: Any = None) -> Any:
    return _tensor(storage, offset, shape, strides, flags)


def _tensor_v3(*arguments: Any) -> Any:
    """As version 2, with the type before the flags."""
    storage, offset, shape, strides, _, _, dtype, flags = (*arguments, None)[:8]
    return _tensor(storage, offset, shape, strides, flags, dtype)


def _sparse_tensor(layout: Any, parts: Any) -> SparseTensor | Unreadable:
    is_coo = layout == "torch.sparse_coo" and type(parts) is tuple and len(parts) >= 3
    if is_coo and all(isinstance(part, TorchTensor) for part in parts[:2]):
        return SparseTensor(parts[0], parts[1], sizes_of(parts[2]))
    return Unreadable("a sparse tensor")


def _tensor_with_attributes(function: Any, kind: Any, arguments: Any, state: Any) -> Any:
    if not isinstance(function, Name) or function.build not in (_tensor, _tensor_v2, _tensor_v3, _sparse_tensor):
        raise TypeError
    return function.build(*arguments)


def _unreadable(what: str, *arguments: Any) -> Unreadable:
    return Unreadable(what)


def _first(value: Any = (), *others: Any) -> Any:
    return value


def _dictionary(pairs: Any = ()) -> dict[str, Any]:
    """Python 3 sets the items afterwards, and Python 2 lists them."""
    if type(pairs) is dict:
        return pairs
    return {key_of(key): value for key, value in pairs} if type(pairs) is list else {}


def _encoded(text: Any, encoding: Any) -> Latin1:
    if text_of(encoding) != "latin1" or not isinstance(text, str | Span):
        raise ForeignName("_codecs.encode")
    return Latin1(text)


def _paddle_tensor(expression: Any, variables: Any = None) -> Any:
    """Paddle saves a LoDTensor as `eval("data", {"data": array})`. Nothing is evaluated here."""
    if text_of(expression) != "data" or type(variables) is not dict or "data" not in variables:
        raise ForeignName("builtins.eval")
    return variables["data"]


BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": _dictionary,
    "collections.defaultdict": _dictionary,
    "collections.Counter": _dictionary,
    "_codecs.encode": _encoded,
    "torch.Size": sizes_of,
    "torch.device": _first,
    "torch.serialization._get_layout": _first,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
    "torch._utils._rebuild_qtensor": partial(_unreadable, "a quantised tensor"),
    "torch._utils._rebuild_nested_tensor": partial(_unreadable, "a nested tensor"),
    "torch._utils._rebuild_meta_tensor_no_storage": partial(_unreadable, "a tensor of the meta device, with no values"),
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "numpy.dtype": NumpyType,
}
MARKS = [
    *("torch.Tensor", "torch.nn.parameter.Parameter", "numpy.ndarray"),
    *(f"torch.per_{kind}" for kind in ("tensor_affine", "channel_affine", "channel_affine_float_qparams")),
    *(f"torch.{name}" for name in (*READ_TYPES, *OTHER_TYPES)),
    *STORAGE_TYPES,
]
for core in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
    BUILDERS[f"{core}.multiarray._reconstruct"] = lambda kind, shape, code: NumpyArray()
    BUILDERS[f"{core}.multiarray.scalar"] = lambda kind, payload: NumpyArray().fill(payload, kind, ())
    BUILDERS[f"{core}.numeric._frombuffer"] = lambda *arguments: NumpyArray().fill(*arguments)
for builtins in ("builtins", "__builtin__"):  # protocol 2 uses the names of Python 2
    BUILDERS |= {f"{builtins}.{name}": _first for name in ("tuple", "set", "frozenset", "bytearray")}
    BUILDERS[f"{builtins}.bytes"] = lambda: Latin1("")
    BUILDERS[f"{builtins}.eval"] = _paddle_tensor
    MARKS += [f"{builtins}.{name}" for name in ("dict", "list", "int", "long", "float")]  # a defaultdict's factory

NAMES = {name: Name(name, build) for name, build in BUILDERS.items()} | {name: Name(name) for name in MARKS}
