"""What CUDA kernels are built from. A CPU run imports none of it.

Kernels loop over a grid of any size. `real = x.dtype.type` wraps each constant, since a bare 0.0 would bring
float64 arithmetic into a float32 kernel. A kernel that meets a bad index calls `refuse` and does not use it.
"""

import math
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np
from numba import config, cuda

from opcli.host import Array
from opcli.kernels import HUGE

F = TypeVar("F", bound=Callable[..., Any])
SIMULATED = bool(config.ENABLE_CUDASIM)
# The simulator spends a Python thread on each GPU thread. Small sizes keep it quick, and let small cases reach
# the paths that split their work.
WARP, BLOCK = (4, 8) if SIMULATED else (32, 256)

if not SIMULATED:  # numba-cuda 0.30 cannot compile without this alias, which NumPy 2.5 has dropped
    vars(np).setdefault("row_stack", np.vstack)


def kernel(function: F) -> Any:
    return cuda.jit(function)


def device(function: F) -> F:
    if not SIMULATED:
        return cuda.jit(device=True)(function)
    from numba.cuda.simulator.kernel import _get_kernel_context

    def call(*args: Any) -> Any:
        """With globals of its own. In Numba's built-in simulator, threads race to swap `cuda` in the module's."""
        return FunctionType(function.__code__, {**function.__globals__, "cuda": _get_kernel_context()})(*args)

    return cast(F, call)


def team_for(width: int) -> int:
    """The threads that share a row of this width: a power of two, up to a warp."""
    return min(1 << max(width - 1, 0).bit_length(), WARP)


if SIMULATED:
    _allocating = threading.Lock()  # the simulator's threads race to create a shared array

    @device
    def shuffle(value: Any, lane: int, team: int) -> Any:
        with _allocating:
            board = cuda.shared.array(BLOCK, object)
        board[cuda.threadIdx.x] = value
        cuda.syncthreads()
        value = board[(cuda.threadIdx.x & -team) + lane]
        cuda.syncthreads()
        return value

else:

    @device
    def shuffle(value: Any, lane: int, team: int) -> Any:
        """The value that `lane` of this thread's team holds. The whole team must call it."""
        first = cuda.laneid & -team
        return cuda.shfl_sync(((1 << team) - 1) << first, value, first + lane)


@device
def team_sum(value: Any, team: int) -> Any:
    lane, distance = cuda.threadIdx.x & (team - 1), team >> 1
    while distance:
        value += shuffle(value, lane ^ distance, team)
        distance >>= 1
    return value


@device
def first_cell(width: int) -> tuple[int, int, int, int]:
    """This thread's (row, column) in a matrix, and the grid's stride in rows and columns."""
    return cuda.grid(1) // width, cuda.grid(1) % width, cuda.gridsize(1) // width, cuda.gridsize(1) % width


@device
def next_cell(cell: tuple[int, int, int, int], width: int) -> tuple[int, int, int, int]:
    """One stride further, without a 64-bit division."""
    row, column, rows, columns = cell
    if column + columns >= width:
        return row + rows + 1, column + columns - width, rows, columns
    return row + rows, column + columns, rows, columns


@device
def refuse(fault: Array, item: int) -> None:
    cuda.atomic.min(fault, 0, item)


@device
def tol(value: Any, real: Any) -> Any:
    return (real(HUGE) if value > real(0) else real(-HUGE)) if math.isinf(value) else value


@device
def log(value: Any, real: Any) -> Any:
    """Python's own, which the simulator calls, raises where C's gives −inf or NaN."""
    if value > real(0):
        return real(math.log(value))
    return real(-math.inf) if value == real(0) else real(math.nan)


@device
def last_at_most(values: Array, count: int, wanted: int) -> int:
    """In the first `count` of ascending `values`, the last position whose value is at most `wanted`, or 0."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        if values[middle] <= wanted:
            low = middle
        else:
            high = middle
    return low


@device
def locate(row: int, held: Array) -> int:
    """Where a table's row lies among those that are `held`. None are listed for a whole table."""
    return last_at_most(held, len(held), row) if len(held) else row
