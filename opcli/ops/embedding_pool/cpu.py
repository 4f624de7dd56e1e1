"""embedding-pool on the CPU."""

from opcli.ops.embedding_pool.gradient import Gradient
from opcli.ops.sequence_pool.cpu import Census, Forward

__all__ = ["Census", "Forward", "Gradient"]
