"""The reading interface: a container of named tensors, each of which is read by ranges of rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from opcli.errors import InputError, NotNumbers
from opcli.host import Array, DType, Shape, memory, threads

WINDOW = 16 << 20  # bytes that a reader handles at a time on its own account
RAGGED = (
    "holds rows of varying length, or other objects. Save the values as one array with their offsets beside it: "
    "X = np.concatenate(rows), and X@LOD0 = np.cumsum([0, *map(len, rows)])"
)


def check_type(label: str, dtype: DType) -> None:
    name = dtype.type.__name__
    if (dtype.kind in "biuf" and dtype.itemsize <= 8 and "float8" not in name) or name == "bfloat16":
        return
    if dtype.kind == "O":
        raise NotNumbers(f"{label} {RAGGED}")
    if dtype.names:
        raise NotNumbers(f"{label} has a compound type ({', '.join(dtype.names)}). Save each field as its own tensor")
    if dtype.kind == "V" and dtype.itemsize == 2:
        raise NotNumbers(
            f"{label} holds 2-byte values of no type, which is how NumPy saves bfloat16. "
            "Save it as float32, or in a safetensors file"
        )
    raise NotNumbers(
        f"{label} holds {'text' if dtype.kind in 'SUT' else dtype.name}, not real numbers", dtype.kind in "SUT"
    )


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn whatever a format's library raises on bad bytes into a refusal."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{label} cannot be read: {error.strerror}") from error
        raise InputError(f"{label} is damaged or cut short: {error or type(error).__name__}") from error


class Source:
    """A tensor somewhere. A scalar counts as one row."""

    gap = 0
    """Bytes between two wanted rows that are cheaper to read than to skip."""
    concurrency = 1
    """Reads that may run at once."""
    in_memory = False
    on_device: Any = None
    """The tensor as a matrix on the GPU, if that is where it lives."""
    remote = False
    unwritten = 0
    """Bytes that the file declares but does not store."""
    storage = "contiguous"

    def __init__(self, label: str, shape: Sequence[int], dtype: DType) -> None:
        check_type(label, dtype)
        self.label, self.dtype = label, dtype
        self.shape: Shape = tuple(map(int, shape))
        self.rows, self.width = self.shape[0] if self.shape else 1, math.prod(self.shape[1:])
        self.row_bytes = self.width * dtype.itemsize
        self.nbytes = self.rows * self.row_bytes
        self.lod: list[Source] = []
        """Offsets that are stored with the tensor itself."""
        self.files: set[Path] = set()
        self.converted: dict[DType, Array] = {}
        """The whole tensor, kept so that a batch loads it once."""
        self.threads = 1
        """For inflating."""
        self.scattered = False
        """Only a few of its pages will be touched."""

    def read(self, start: int, stop: int) -> Array:
        """Rows, in any order of memory and of bytes. Rising ranges that overlap by at most a row are cheapest."""
        raise NotImplementedError

    def whole(self) -> Array:
        memory.require(self.nbytes, self.label)
        return self.read(0, self.rows).reshape(self.shape)

    def windows(self, size: int = WINDOW) -> Iterator[tuple[int, Array]]:
        """(first row, matrix) over the whole tensor."""
        memory.require(self.row_bytes, f"one row of {self.label}")
        step = max(size // max(self.row_bytes, 1), 1)
        for start in range(0, self.rows if self.width else 0, step):
            yield start, self.read(start, min(start + step, self.rows)).reshape(-1, self.width)
        self.verify()

    def runs(self, rows: Array) -> list[tuple[int, int]]:
        """Cut ascending `rows` into runs that are each worth one read."""
        window = rows // max(WINDOW // max(self.row_bytes, 1), 1)
        apart = ((np.diff(rows) - 1) * self.row_bytes > self.gap) | (np.diff(window) > 0)
        return list(pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)])) if len(rows) else []

    def take(self, rows: Array) -> Array:
        """The ascending `rows`, reading little besides."""
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def fetch(run: tuple[int, int]) -> None:
            wanted = rows[slice(*run)]
            taken[slice(*run)] = self.read(int(wanted[0]), int(wanted[-1]) + 1)[wanted - wanted[0]]

        threads.each(self.runs(rows), fetch, self.concurrency)
        return taken

    def verify(self) -> None:
        """Finish the checksum of what has been read, where the format has one."""

    def fetched(self) -> int:
        """Bytes that have come over a network for it, since the last call."""
        return 0

    def version(self) -> str:
        """What tells a changed remote tensor from the one before."""
        return ""


class ArraySource(Source):
    in_memory = True

    def __init__(self, label: str, array: Array) -> None:
        super().__init__(label, array.shape, array.dtype)
        self.array = array.reshape(array.shape or 1)

    def read(self, start: int, stop: int) -> Array:
        return self.array[start:stop]

    def take(self, rows: Array) -> Array:
        return self.array.take(rows, 0)


class Container:
    """Named tensors and attributes: a file, a group inside one, or a dict."""

    parent: "Container | None" = None
    remote: Any = None
    """Its `RemoteBytes`, if it is at a URL."""
    single = False
    """It is a one-tensor file."""

    def __init__(self, label: str, path: Path | None = None) -> None:
        self.label, self.path = label, path
        self._sources: dict[str, Source] = {}

    def names(self) -> list[str]:
        """Of its members, groups included."""
        raise NotImplementedError

    def _open(self, name: str) -> Source:
        raise NotImplementedError

    def _value(self, name: str) -> Any:
        """A small member of any type, text included."""
        raise NotImplementedError

    def attributes(self) -> list[str]:
        """The names of the attributes that are kept apart from the members."""
        return []

    def attribute(self, name: str) -> Any:
        raise KeyError(name)

    def is_group(self, name: str) -> bool:
        return False

    def group(self, name: str) -> "Container":
        raise InputError(f"{self.label} has no group {name!r}: only HDF5 files have groups")

    def locate(self, name: str) -> "tuple[Container, str] | None":
        """The container that holds the member or path `name`, and its name there."""
        return (self, name) if name in self.names() else None

    def identity(self) -> int:
        """Equal for two names of one group."""
        return id(self)

    def release(self) -> None:
        """Let go of the tensors that were opened, with their descriptors and buffers."""
        self._sources.clear()

    def close(self) -> None:
        self.release()

    def tensors(self) -> list[str]:
        return [name for name in self.names() if not self.is_group(name)]

    def label_of(self, name: str) -> str:
        return f"{self.label}: {name}" if self.label else name

    def tensor(self, name: str) -> Source:
        if name not in self._sources:
            with reading(self.label_of(name)):
                self._sources[name] = self._open(name)
            self._sources[name].files.update([self.path] if self.path else [])
        return self._sources[name]

    def value(self, name: str) -> Any:
        """A member that bears an attribute's name, as a Python value."""
        with reading(self.label_of(name)):
            return plain(self._value(name))


def plain(value: Any) -> Any:
    """NumPy's scalars, one-element arrays and bytes as Python's numbers and text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else [plain(item) for item in np.ravel(value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def require_scalar(label: str, shape: Shape | None) -> None:
    if shape is None or math.prod(shape) != 1:
        raise InputError(f"{label} bears an attribute's name, so it must be one value, but its shape is {shape}")


class OneTensor(Container):
    """A file that holds one tensor, which is named after the file."""

    single = True

    def __init__(self, label: str, name: str, source: Source) -> None:
        super().__init__(label)
        self._name, self._source = name, source

    def names(self) -> list[str]:
        return [self._name]

    def _open(self, name: str) -> Source:
        return self._source

    def _value(self, name: str) -> Any:
        require_scalar(self.label, self._source.shape)
        return self._source.whole()
