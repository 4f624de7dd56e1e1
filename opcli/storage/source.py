"""The reading interface for one tensor, which is read by ranges of rows, and the views of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from opcli.errors import Damaged, InputError, NotNumbers
from opcli.host import BFLOAT16, Array, DType, Shape, is_bfloat16, memory, threads
from opcli.storage.versions import Version

WINDOW = 16 << 20  # bytes that a reader handles at a time on its own account
MOST_UNWRITTEN = 256 * 10**9  # bytes of fill values that are still worth streaming
RAGGED = (
    "holds rows of varying length, or other objects. Save the values as one array with their offsets beside it: "
    "X = np.concatenate(rows), and X@LOD0 = np.cumsum([0, *map(len, rows)])"
)


def check_type(label: str, dtype: DType) -> None:
    if (dtype.kind in "biuf" and dtype.itemsize <= 8 and "float8" not in dtype.type.__name__) or is_bfloat16(dtype):
        return
    if dtype.kind == "f":
        raise NotNumbers(
            f"{label} holds floats of {8 * dtype.itemsize} bits, which opcli does not read. Save "
            "it as float64 or float32"
        )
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
        if isinstance(error, NotImplementedError):
            raise InputError(f"{label} is stored in a way that cannot be read: {error}") from error
        raise Damaged(f"{label} is damaged or cut short: {error or type(error).__name__}") from error


def runs_of(rows: Array, row_bytes: int, gap: int) -> list[tuple[int, int]]:
    """Cut ascending `rows` into runs that span at most a window, with at most `gap` bytes between two rows."""
    window = rows // max(WINDOW // max(row_bytes, 1), 1)
    apart = ((np.diff(rows) - 1) * row_bytes > gap) | (np.diff(window) > 0)
    return list(pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rows)])) if len(rows) else []


class Access(NamedTuple):
    """How the caller wants a read to be done."""

    threads: int = 1
    scattered: bool = False
    """Only a few of the pages will be touched."""


PLAIN = Access()


class SparseRows(NamedTuple):
    """What makes a tensor row-sparse: the row that each of its rows stands for, in a tensor of this height."""

    rows: "Source"
    height: int | None


class Source:
    """A tensor somewhere. A scalar counts as one row."""

    gap = 0
    """Bytes between two wanted rows that are cheaper to read than to skip."""
    concurrency = 1
    """Reads that may run at once."""
    in_memory = False
    remote = False
    is_direct = True
    """A read gives the bytes where they lie, and makes no copy."""
    storage = "contiguous"
    has_values = True
    """If not, it stands for a tensor of which only the shape and the type are known, and reads as zeros."""

    def __init__(self, label: str, shape: Sequence[int], dtype: DType) -> None:
        check_type(label, dtype)
        self.label = label
        self.dtype = dtype
        self.shape: Shape = tuple(map(int, shape))
        self.rows = self.shape[0] if self.shape else 1
        self.width = math.prod(self.shape[1:])
        self.row_bytes = self.width * dtype.itemsize
        self.nbytes = self.rows * self.row_bytes
        self.lod: Sequence[Source] = []
        """Offsets that are stored with the tensor itself."""
        self.sparse: SparseRows | None = None
        self.files: set[Version] = set()

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        """Rows, in any order of memory and of bytes. Rising ranges that overlap by at most a row are cheapest."""
        raise NotImplementedError

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        """Ranges of the first axes. A source that can read less than whole rows overrides it."""
        return self.read(index[0].start, index[0].stop, access)[(slice(None), *index[1:])]

    def merged(self, axes: int) -> "Source":
        """The tensor with its first `axes` axes as one."""
        return self if axes <= 1 else Merged(self, axes)

    def transposed(self) -> "Source | None":
        """The tensor with its axes in reverse, if that is the order in which it lies."""
        return None

    def ragged(self) -> "Source":
        """The tensor with a LoD, if it was stored as lists that all have one length."""
        return self

    def unwritten(self) -> int:
        """Bytes that the file declares but does not store."""
        return 0

    def whole(self) -> Array:
        memory.require(self.nbytes, self.label)
        return np.asarray(self.read(0, self.rows)).reshape(self.shape)

    def windows(self, size: int = WINDOW, access: Access = PLAIN) -> Iterator[tuple[int, Array]]:
        """(first entry, entries) over the whole tensor, in C order."""
        axes = next(axes for axes in range(1, 65) if math.prod(self.shape[axes:]) * self.dtype.itemsize <= max(size, 8))
        flat = self.merged(axes)
        step = max(size // max(flat.row_bytes, 1), 1)
        for start in range(0, flat.rows if flat.width else 0, step):
            yield start * flat.width, flat.read(start, min(start + step, flat.rows), access).reshape(-1)
        flat.verify()

    def runs(self, rows: Array) -> list[tuple[int, int]]:
        """Cut ascending `rows` into runs that are each worth one read."""
        return runs_of(rows, self.row_bytes, self.gap)

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        """The ascending `rows`, reading little besides."""
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def fetch(run: tuple[int, int]) -> None:
            wanted = rows[slice(*run)]
            taken[slice(*run)] = self.read(int(wanted[0]), int(wanted[-1]) + 1, access)[wanted - wanted[0]]

        threads.each(self.runs(rows), fetch, self.concurrency)
        return taken

    def verify(self) -> None:
        """Refuse what has been read if its file has changed, or if it fails the format's checksum."""
        for version in self.files:
            version.check()

    def fetched(self) -> int:
        """Bytes that have come over a network for it, since the last call."""
        return 0

    def remote_versions(self) -> list[tuple[int, str]]:
        """The size and the version of each URL that it lies at. A version is empty if its server names none."""
        return []


class Linear(Source):
    """A source whose entries lie in C order, so that any shape of as many entries reads alike."""

    def entries(self, first: int, count: int, access: Access) -> Array:
        raise NotImplementedError

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.entries(start * self.width, (stop - start) * self.width, access).reshape(
            stop - start, *self.shape[1:]
        )

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        if len(index) == 1 or index[0].stop - index[0].start != 1:
            return super().box(index, access)
        first = index[0].start * self.shape[1]
        return self.merged(2).box((slice(first + index[1].start, first + index[1].stop), *index[2:]), access)[None]

    def merged(self, axes: int) -> Source:
        return self if axes <= 1 else Reshaped(self, axes)


class View(Source):
    """Another source, seen in another shape or type."""

    def __init__(self, inner: Source, shape: Sequence[int], dtype: DType) -> None:
        super().__init__(inner.label, shape, dtype)
        self.inner = inner
        self.files = inner.files
        self.lod = inner.lod
        self.sparse = inner.sparse
        self.gap = inner.gap
        self.concurrency = inner.concurrency
        self.storage = inner.storage
        self.in_memory = inner.in_memory
        self.remote = inner.remote
        self.is_direct = inner.is_direct

    def unwritten(self) -> int:
        return self.inner.unwritten()

    def verify(self) -> None:
        self.inner.verify()

    def fetched(self) -> int:
        return self.inner.fetched()

    def remote_versions(self) -> list[tuple[int, str]]:
        return self.inner.remote_versions()


def _merged_shape(shape: Shape, axes: int) -> Shape:
    return math.prod(shape[:axes]), *shape[axes:]


class Reshaped(View, Linear):
    inner: Linear

    def __init__(self, inner: Linear, axes: int) -> None:
        super().__init__(inner, _merged_shape(inner.shape, axes), inner.dtype)

    def entries(self, first: int, count: int, access: Access) -> Array:
        return self.inner.entries(first, count, access)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """The few boxes that together hold a range of the entries of `shape`, in order."""
    inner = math.prod(shape[1:])
    while start < stop:
        first, within = divmod(start, inner)
        if within == 0 and stop - start >= inner:
            yield (slice(first, stop // inner),)
            start = stop - stop % inner
        else:
            end = min(stop - first * inner, inner)
            yield from ((slice(first, first + 1), *box) for box in boxes(shape[1:], within, end))
            start = first * inner + end


class Merged(View):
    def __init__(self, inner: Source, axes: int) -> None:
        super().__init__(inner, _merged_shape(inner.shape, axes), inner.dtype)
        self._axes = axes
        self.is_direct = False

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        parts = [self.inner.box(box, access) for box in boxes(self.inner.shape[: self._axes], start, stop)]
        parts = [part.reshape(_merged_shape(part.shape, self._axes)) for part in parts]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])


class Decoded(View):
    """Each entry of another source, passed through a function."""

    def __init__(self, inner: Source, dtype: DType, decode: Callable[[Array], Array]) -> None:
        super().__init__(inner, inner.shape, dtype)
        self._decode = decode
        self.is_direct = inner.is_direct and dtype.itemsize == inner.dtype.itemsize

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self._decode(self.inner.read(start, stop, access))

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        return self._decode(self.inner.box(index, access))

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        return self._decode(self.inner.take(rows, access))

    def merged(self, axes: int) -> Source:
        return self if axes <= 1 else Decoded(self.inner.merged(axes), self.dtype, self._decode)

    def ragged(self) -> Source:
        return Decoded(self.inner.ragged(), self.dtype, self._decode)


class FirstRows(View):
    def __init__(self, inner: Source, rows: int) -> None:
        super().__init__(inner, (rows, *inner.shape[1:]), inner.dtype)

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.inner.read(start, stop, access)

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        return self.inner.take(rows, access)


def flat(source: Source) -> Source:
    """The tensor with a row for each entry."""
    return source.merged(len(source.shape))


def are_equal(first: Source, second: Source) -> bool:
    """Whether both hold the same bytes."""
    if (first.shape, first.dtype.str) != (second.shape, second.dtype.str) or first.lod or second.lod:
        return False
    pairs = zip(first.windows(), second.windows(), strict=True)
    return all(np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}")) for (_, a), (_, b) in pairs)


def bits_as_bfloat16(bits: Any) -> Any:
    return (bits if bits.dtype.isnative else bits.astype("=u2")).view(BFLOAT16)


def as_bfloat16(source: Source) -> Source:
    """Entries of 16 bits, as the bfloat16 that they are."""
    return Decoded(source, BFLOAT16, bits_as_bfloat16)


class ArraySource(Source):
    """An array of the host, or one of a GPU."""

    in_memory = True

    def __init__(self, label: str, array: Any) -> None:
        super().__init__(label, array.shape, array.dtype)
        self.array = array if array.shape else array.reshape(1)

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.array[start:stop]

    def merged(self, axes: int) -> Source:
        if axes <= 1 or (isinstance(self.array, np.ndarray) and not self.array.flags.c_contiguous):
            return super().merged(axes)
        flat = ArraySource(self.label, self.array.reshape(_merged_shape(self.shape, axes)))
        flat.files = self.files
        return flat

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        return np.asarray(self.array).take(rows, 0)


def check_written(source: Source) -> None:
    if source.nbytes > MOST_UNWRITTEN and source.unwritten() > MOST_UNWRITTEN:
        raise InputError(
            f"{source.label} claims the shape {list(source.shape)}, but {memory.format_size(source.unwritten())} "
            "of it was never written to the file"
        )
