"""cross-entropy on the GPU: a thread for each row."""

from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import device, kernel, log, refuse, tol
from opcli.kernels.gpu.launch import Streams
from opcli.ops.cross_entropy import MOST_PROBABLE
from opcli.ops.job import Block, Pass


@device
def is_usable(x: Array, label: int, i: int, strict: bool) -> bool:
    real = x.dtype.type
    return 0 <= label < x.shape[1] and not (strict and (x[i, label] < real(0) or x[i, label] > real(MOST_PROBABLE)))


@kernel
def forward(x: Array, label: Array, strict: bool, y: Array, fault: Array) -> None:
    real = x.dtype.type
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        if is_usable(x, label[i, 0], i, strict):
            y[i, 0] = real(0) - tol(log(x[i, label[i, 0]], real), real)
        else:
            refuse(fault, i)


@kernel
def gradient(x: Array, label: Array, strict: bool, dy: Array, dx: Array, fault: Array) -> None:
    real = x.dtype.type
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        if not is_usable(x, label[i, 0], i, strict):
            refuse(fault, i)
        elif dy[i, 0] != real(0):
            dx[i, label[i, 0]] = -tol(dy[i, 0] / x[i, label[i, 0]], real)


class Forward(Pass[Streams]):
    def __call__(self, block: Block) -> None:
        self.on.run(
            forward, len(block.rows), block["X"], block["Label"], not self.job.compat, block["Y"], self.on.fault
        )


class Gradient(Pass[Streams]):
    def __call__(self, block: Block) -> None:
        args = block["X"], block["Label"], not self.job.compat, block["Y@GRAD"], block["X@GRAD"], self.on.fault
        self.on.run(gradient, len(block.rows), *args)
