"""A driver for NUMBA_ENABLE_CUDASIM=1. It runs the kernels' Python on Numba's simulator, in teams of one thread."""

import ctypes
import math
import time
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda

from opcli.host import HALF_TYPES, arithmetic_dtype
from opcli.kernels.gpu.driver import Driver, Launch, Variant
from opcli.kernels.gpu.products import Factor, Product
from opcli.kernels.signature import ArrayType, Kernel, Translator, TupleType


def _view(address: int, shape: tuple[int, ...], type_name: str) -> Any:
    dtype = arithmetic_dtype(type_name)
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)) if size else None)


class _Vector(np.ndarray):
    """A kernel's vectors are values, so `a += b` must leave any other name for `a` alone."""

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return self + other

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        return self - other


class _Matrix:
    def __init__(self, address: int, rows: int, columns: int, dtype: str | None) -> None:
        self.is_present = dtype is not None
        self.address = address
        self.shape = (rows, columns)
        self.values = _view(address, self.shape, dtype or "u1")
        self.itemsize = self.values.itemsize
        self.type: Any = np.float32 if dtype in HALF_TYPES else self.values.dtype.type

    def __len__(self) -> int:
        return self.shape[0]

    def _index(self, at: Any) -> Any:
        return at if type(at) is tuple else divmod(at, self.shape[1])

    def __getitem__(self, at: Any) -> Any:
        value = self.values[self._index(at)] if self.is_present else 0
        return self.type(value) if issubclass(self.type, np.floating) else int(value)

    def __setitem__(self, at: Any, value: Any) -> None:
        self.values[self._index(at)] = value


def _primitives(lanes: int) -> dict[str, Any]:
    def load(x: _Matrix, row: int, column: int, fill: Any = 0) -> Any:
        return x.values[row, column : column + lanes].astype(x.type)

    def store(x: _Matrix, row: int, column: int, value: Any) -> None:
        x.values[row, column : column + lanes] = value

    def atomic_add(x: _Matrix, row: int, column: int, value: Any) -> Any:
        return cuda.atomic.add(x.values, (row, column), value)

    def set_bit(words: _Matrix, position: int) -> None:
        cuda.atomic.or_(words.values.view(np.uint32), (position >> 5, 0), 1 << (position & 31))

    def nothing(*args: Any) -> None:
        pass

    return {
        **dict.fromkeys(("load", "load_whole"), load),
        **dict.fromkeys(("store", "store_whole", "stream"), store),
        **dict.fromkeys(("prefetch", "prefetch_vector", "team_barrier"), nothing),
        **dict.fromkeys(("log1p", "log1p_unit"), np.log1p),
        **{"exp_nonpositive": np.exp, "expm1_nonpositive": np.expm1, "log": np.log, "where": np.where},
        **{"any_of": np.any, "total": np.sum, "largest": np.max, "atomic_add": atomic_add, "set_bit": set_bit},
        "for_sums": lambda values: values,
        "popcount": lambda bits: int(bits & 0xFFFFFFFF).bit_count(),
        "present": lambda x: getattr(x, "is_present", True),
        "type_of": lambda x: x.type,
        "until_aligned": lambda x, row, column: (
            -(x.address + (row * x.shape[1] + column) * x.itemsize) % 64 // x.itemsize
        ),
        "cast": lambda value, like: np.full(lanes, value).astype(getattr(like, "type", like)).view(_Vector),
        "positions": lambda like: np.arange(lanes, dtype=np.int32),
        "lane": lambda vector, position: vector[position],
        "fma": lambda a, b, c: (a * b + c).astype(c.dtype),
        "team": lambda: 1,
        "rank": lambda: 0,
        "exchange": lambda value, partner: value,
        "matching": lambda value: 1,
    }


def _rebuild(described: Any, values: Iterator[Any]) -> Any:
    if isinstance(described, TupleType):
        fields = [_rebuild(each, values) for each in described.fields]
        return tuple(fields) if described.kind is tuple else described.kind(*fields)
    if described is None or isinstance(described, ArrayType):
        return _Matrix(next(values), next(values), next(values), described and described.dtype)
    return next(values)


class Simulator(Driver):
    """Everything happens at once, in the host's memory."""

    name = "simulator"
    memory = 1 << 40
    is_real = False
    capability = 9, 0
    warp = block = most_threads = 1
    most_blocks = 2

    def __init__(self) -> None:
        self._memory: dict[int, Any] = {}
        self._times: list[float] = []

    def _nothing(self, *args: Any, **named: Any) -> Any:
        return None

    __enter__ = __exit__ = follow = wait_for_stream = wait_for_event = wait_for_all = _nothing

    def allocate(self, size: int, stream: int = 0) -> int:
        room = np.empty(size + 256, np.uint8)
        self._memory[address := room.ctypes.data + -room.ctypes.data % 256] = room
        return address

    def free(self, address: int, stream: int = 0) -> None:
        del self._memory[address]

    allocate_pinned = allocate
    free_pinned = free

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(to, source, size)

    upload = download = copy

    def clear(self, address: int, size: int, stream: int) -> None:
        ctypes.memset(address, 0, size)

    def new_stream(self) -> int:
        return 0

    def new_event(self) -> int:
        self._times.append(0.0)
        return len(self._times) - 1

    def record(self, event: int, stream: int) -> None:
        self._times[event] = time.perf_counter()

    def seconds(self, start: int, stop: int) -> float:
        return self._times[stop] - self._times[start]

    def load(self, kernel: Kernel, variant: Variant, layout: str) -> Launch:
        # Python's own functions raise where C's give an infinity or NaN.
        quiet = SimpleNamespace(
            inf=math.inf,
            nan=math.nan,
            **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "isinf")},
        )
        constants = {"LANES": variant.lanes, "ON_GPU": True, "math": quiet}
        body = Translator(_primitives(variant.lanes), constants, lambda function: function).copy(kernel)

        def run(blocks: int, team: int, teams: int, stream: int, values: Sequence[Any]) -> None:
            items = values[0]
            fault = values[1]
            rest = iter(values[2:])
            args = [_rebuild(each, rest) for each in variant.types]

            @cuda.jit
            def entry() -> None:
                with np.errstate(all="ignore"):
                    for item in range(cuda.grid(1), items, cuda.gridsize(1)):
                        if body(item, *args):
                            _view(fault, (1,), "i8")[0] = item

            entry[blocks, teams]()

        return run

    def multiply(self, product: Product, stream: int) -> None:
        def matrix(factor: Factor, rows: int, columns: int) -> Any:
            shape = (columns, rows) if factor.is_flipped else (rows, columns)
            values = _view(factor.address, shape, product.factor_type).astype(product.dtype)
            return values.T if factor.is_flipped else values

        out = _view(product.c, (product.rows, product.columns), product.dtype)
        with np.errstate(all="ignore"):
            found = matrix(product.a, product.rows, product.depth) @ matrix(product.b, product.depth, product.columns)
            out[...] = product.alpha * found + (out if product.beta else 0)
