"""embedding-pool on the GPU."""

from opcli.ops.embedding_pool.gradient import Gradient
from opcli.ops.sequence_pool.cuda import Census, Forward

__all__ = ["Census", "Forward", "Gradient"]
