"""Matrix products on a card, by cuBLAS through CuPy."""

import ctypes
import threading
from typing import NamedTuple

from opcli.errors import InputError

# cudaDataType, and cublasComputeType_t. Float32 sums in this mode use no TF32.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
COMPUTE_TYPES = {"float32": 68, "float64": 70}
DEFAULT_ALGORITHM = -1


class Factor(NamedTuple):
    address: int
    is_flipped: bool


class Product(NamedTuple):
    """`c = alpha·op(a)·op(b) + beta·c` for row-major matrices. `c` is the address of one of [rows, columns]."""

    factor_type: str
    dtype: str
    """That of the sums, and of `c`."""
    a: Factor
    b: Factor
    c: int
    rows: int
    columns: int
    depth: int
    alpha: float
    beta: float


class _ForeignStream(NamedTuple):
    """A stream as the CUDA stream protocol hands it to another library."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Blas(threading.local):
    """A thread's handle, for the card whose context is current."""

    def __init__(self) -> None:
        try:
            from cupy.cuda import Stream, cublas
        except ImportError as error:
            raise InputError(
                "matrix products on a GPU need CuPy: install opcli with the extra [gpu] or [gpu-cu12]"
            ) from error
        self._streams = Stream
        self._multiply = cublas.gemmEx
        self._handle = cublas.create()

    def multiply(self, product: Product, stream: int) -> None:
        factor_type, dtype, a, b, c, rows, columns, depth, alpha, beta = product
        real = ctypes.c_float if dtype == "float32" else ctypes.c_double
        scales = real(alpha), real(beta)
        kind = DATA_TYPES[factor_type]
        # CuPy sets the handle to its own current stream before each product, so ours must be that one.
        with self._streams.from_external(_ForeignStream(stream)):
            # cuBLAS is column-major, so it computes cᵀ = op(b)ᵀ·op(a)ᵀ.
            self._multiply(
                *(self._handle, int(b.is_flipped), int(a.is_flipped), columns, rows, depth),
                ctypes.addressof(scales[0]),
                *(b.address, kind, depth if b.is_flipped else columns),
                *(a.address, kind, rows if a.is_flipped else depth),
                ctypes.addressof(scales[1]),
                *(c, DATA_TYPES[dtype], columns),
                *(COMPUTE_TYPES[dtype], DEFAULT_ALGORITHM),
            )
