"""softmax-cross-entropy on the CPU."""

from opcli.kernels.launch import Scratch, Threads
from opcli.kernels.softmax import softmax_gradient, softmax_loss
from opcli.ops.job import Block, Pass

ROW_COST = 512  # its logarithm and its reductions, as bytes


class Forward(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        x = block["Logits"]
        self.on.run(softmax_loss, len(x), ROW_COST + x[:1].nbytes, x, block["Label"], block["Loss"])


class Gradient(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        x, at_labels = block["Logits"], Scratch((self.job["NT"],), self.job.dtype)
        args = x, block["Label"], block["Loss@GRAD"], at_labels, block["Logits@GRAD"]
        self.on.run(softmax_gradient, len(x), ROW_COST + 2 * x[:1].nbytes, *args)
