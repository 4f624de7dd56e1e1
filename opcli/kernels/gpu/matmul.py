"""Matrix products, tiled through shared memory, with 4 × 4 results in each thread's registers."""

from typing import Any

from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import SIMULATED, device, kernel
from opcli.kernels.gpu.launch import Streams

SIDE = 2 if SIMULATED else 16  # a block is SIDE × SIDE threads
TILE, DEPTH, THREADS = 4 * SIDE, 16, SIDE * SIDE
PADDED = TILE + 1  # against bank conflicts


@device
def stage(matrix: Array, along_rows: bool, first: int, k0: int, tile: Array) -> None:
    """tile[k, m] = entry k0 + k of vector first + m. The vectors are the matrix's rows, or else its columns."""
    for at in range(cuda.threadIdx.x, TILE * DEPTH, THREADS):
        m, k = (at // DEPTH, at % DEPTH) if along_rows else (at % TILE, at // TILE)  # neighbours read neighbours
        row, column = (first + m, k0 + k) if along_rows else (k0 + k, first + m)
        inside = row < matrix.shape[0] and column < matrix.shape[1]
        tile[k, m] = matrix[row, column] if inside else matrix.dtype.type(0)


@device
def plus_scaled(sums: Any, scale: Any, values: Any) -> Any:
    return (
        sums[0] + scale * values[0],
        sums[1] + scale * values[1],
        sums[2] + scale * values[2],
        sums[3] + scale * values[3],
    )


@device
def put(sums: Any, row: int, column: int, onto: bool, out: Array) -> None:
    for k in range(4):
        if row < out.shape[0] and column + k * SIDE < out.shape[1]:
            value = sums[0] if k == 0 else sums[1] if k == 1 else sums[2] if k == 2 else sums[3]
            out[row, column + k * SIDE] = out[row, column + k * SIDE] + value if onto else value


@kernel
def product(a: Array, a_rows: bool, b: Array, b_rows: bool, depth: int, onto: bool, out: Array) -> None:
    for _ in range(2 if SIMULATED else 1):  # the simulator's threads race to create these, and agree the second time
        left = cuda.shared.array((DEPTH, PADDED), a.dtype)
        right = cuda.shared.array((DEPTH, PADDED), a.dtype)
        cuda.syncthreads()
    y, x, zero = cuda.threadIdx.x // SIDE, cuda.threadIdx.x % SIDE, a.dtype.type(0)
    across = (out.shape[1] + TILE - 1) // TILE
    for tile in range(cuda.blockIdx.x, (out.shape[0] + TILE - 1) // TILE * across, cuda.gridDim.x):
        row, column = tile // across * TILE, tile % across * TILE
        s0 = s1 = s2 = s3 = (zero, zero, zero, zero)
        for k0 in range(0, depth, DEPTH):
            stage(a, a_rows, row, k0, left)
            stage(b, b_rows, column, k0, right)
            cuda.syncthreads()
            for k in range(DEPTH):
                values = right[k, x], right[k, x + SIDE], right[k, x + 2 * SIDE], right[k, x + 3 * SIDE]
                s0, s1 = plus_scaled(s0, left[k, y], values), plus_scaled(s1, left[k, y + SIDE], values)
                s2, s3 = plus_scaled(s2, left[k, y + 2 * SIDE], values), plus_scaled(s3, left[k, y + 3 * SIDE], values)
            cuda.syncthreads()
        put(s0, row + y, column + x, onto, out)
        put(s1, row + y + SIDE, column + x, onto, out)
        put(s2, row + y + 2 * SIDE, column + x, onto, out)
        put(s3, row + y + 3 * SIDE, column + x, onto, out)


def matmul(
    gpu: Streams, a: Any, b: Any, out: Any, *, flip_a: bool = False, flip_b: bool = False, onto: bool = False
) -> None:
    """out = a·b, where `flip` transposes a factor, and `onto` adds to what is there."""
    tiles = -(-out.shape[0] // TILE) * -(-out.shape[1] // TILE)
    gpu.run(product, tiles * THREADS, a, not flip_a, b, flip_b, a.shape[0 if flip_a else 1], onto, out, block=THREADS)
