"""A pytest plugin for mock_driver.c: after numba-cuda has compiled and launched a kernel, this runs its Python.

Unlike the simulator it leaves the host code, the warp and block sizes and the shuffles' masks as on a real card.
"""

import inspect
from functools import cache
from types import FunctionType, SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet
from numba.cuda import dispatcher


class Atomics:
    def add(self, array, at, value):
        before = array[at]
        array[at] += value
        return before

    def min(self, array, at, value):
        array[at] = min(array[at], value)


class Cuda:
    """What a kernel sees as `cuda`. The threads of a block take turns, each until it has to wait."""

    atomic = Atomics()
    laneid = property(lambda self: self.threadIdx.x % 32)
    local = SimpleNamespace(array=lambda shape, dtype: np.full(shape, 77, dtype))
    shared = property(lambda self: SimpleNamespace(array=self._shared_array))

    def grid(self, axes):
        return self.blockIdx.x * self.blockDim.x + self.threadIdx.x

    def gridsize(self, axes):
        return self.blockDim.x * self.gridDim.x

    def _shared_array(self, shape, dtype):
        return self._shared.setdefault(inspect.currentframe().f_back.f_lasti, self.local.array(shape, dtype))

    def _meet(self, group, size, value):
        thread, self._moved = self.threadIdx.x, True
        turn = self._turns[group, thread] = self._turns.get((group, thread), 0) + 1
        board = self._boards.setdefault((group, turn), {})
        board[thread] = value
        while len(board) < size:
            getcurrent().parent.switch()
        return board

    def syncthreads(self):
        self._meet("block", self.blockDim.x, None)

    def shfl_sync(self, mask, value, lane):
        mask, warp = int(mask), self.threadIdx.x - self.laneid
        assert mask < 2**32 and mask >> self.laneid & 1
        return self._meet((warp, mask), mask.bit_count(), value)[warp + lane]

    def run_block(self, body):
        self._turns, self._boards, self._shared = {}, {}, {}
        threads = {thread: greenlet(body) for thread in range(self.blockDim.x)}
        while threads:
            self._moved = False
            for thread in list(threads):
                self.threadIdx = SimpleNamespace(x=thread)
                threads[thread].switch()
                if threads[thread].dead:
                    del threads[thread]
                    self._moved = True
            assert self._moved, "threads wait for one that never comes"


cuda = Cuda()
real_launch = dispatcher._Kernel.launch


@cache
def interpreted(function):
    names = {
        name: (lambda *args, inner=value.py_func: interpreted(inner)(*args))
        for name, value in function.__globals__.items()
        if isinstance(value, dispatcher.CUDADispatcher)
    }
    return FunctionType(function.__code__, {**function.__globals__, **names, "cuda": cuda})


def on_host(value):
    if not hasattr(value, "__cuda_array_interface__"):
        return value
    if value.size == 0:
        return np.empty(value.shape, value.dtype)
    return np.asarray(SimpleNamespace(__array_interface__=value.__cuda_array_interface__))


def launch(kernel, args, grid, block, *rest):
    real_launch(kernel, args, grid, block, *rest)
    assert grid[0] > 0 and 0 < block[0] <= 1024
    cuda.gridDim, cuda.blockDim, args = SimpleNamespace(x=grid[0]), SimpleNamespace(x=block[0]), [*map(on_host, args)]
    for number in reversed(range(grid[0])):  # blocks run in no promised order
        cuda.blockIdx = SimpleNamespace(x=number)
        cuda.run_block(np.errstate(all="ignore")(lambda: interpreted(kernel.py_func)(*args)))


dispatcher._Kernel.launch = launch
vars(np).pop("row_stack", None)  # as in NumPy 2.5, whichever is installed
