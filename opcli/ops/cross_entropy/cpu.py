"""cross-entropy on the CPU. Each row costs one cache miss, so the loops run far ahead with prefetches."""

import math

from opcli.host import Array
from opcli.kernels import HUGE
from opcli.kernels.functions import log, tol
from opcli.kernels.jit import helper, kernel
from opcli.kernels.launch import Threads
from opcli.kernels.simd import LANES, load, prefetch, store
from opcli.ops.cross_entropy import MOST_PROBABLE
from opcli.ops.job import Block, Pass

AHEAD = 48  # rows


@helper
def is_usable(x: Array, label: Array, i: int, strict: bool) -> bool:
    if i + AHEAD < len(x):
        prefetch(x, i + AHEAD, label[i + AHEAD, 0])
    if label[i, 0] < 0 or label[i, 0] >= x.shape[1]:
        return False
    p = x[i, label[i, 0]]
    return not (strict and (p < 0 or p > MOST_PROBABLE))


@kernel
def forward(start: int, stop: int, x: Array, label: Array, strict: bool, y: Array) -> int:
    """Over runs of LANES rows; `y` is [1, N]."""
    for i in range(start * LANES, min(stop * LANES, len(x))):
        if not is_usable(x, label, i, strict):
            return i
        y[0, i] = x[i, label[i, 0]]
    for i in range(start * LANES, stop * LANES, LANES):
        store(y, 0, i, 0 - tol(log(load(y, 0, i))))
    return -1


@kernel
def gradient(start: int, stop: int, x: Array, label: Array, strict: bool, dy: Array, dx: Array) -> int:
    for i in range(start, stop):
        if not is_usable(x, label, i, strict):
            return i
        if dy[i, 0] != 0:
            slope = dy[i, 0] / x[i, label[i, 0]]
            dx[i, label[i, 0]] = -HUGE if slope == math.inf else HUGE if slope == -math.inf else -slope
    return -1


class Forward(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        args = block["X"], block["Label"], not self.job.compat, block["Y"].reshape(1, -1)
        self.on.run(forward, -(-len(block.rows) // LANES), 128 * LANES, *args)


class Gradient(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        args = block["X"], block["Label"], not self.job.compat, block["Y@GRAD"], block["X@GRAD"]
        self.on.run(gradient, len(block.rows), 128 + block["X"][:1].nbytes, *args)
