"""softmax-cross-entropy on the GPU."""

from opcli.kernels.gpu.launch import Streams
from opcli.kernels.gpu.softmax import softmax_gradient, softmax_loss
from opcli.ops.job import Block, Pass


class Forward(Pass[Streams]):
    def __call__(self, block: Block) -> None:
        softmax_loss(self.on, block["Logits"], block["Label"], block["Loss"])


class Gradient(Pass[Streams]):
    def __call__(self, block: Block) -> None:
        softmax_gradient(self.on, block["Logits"], block["Label"], block["Loss@GRAD"], block["Logits@GRAD"])
