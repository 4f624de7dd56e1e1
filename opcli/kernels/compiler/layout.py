"""Offsets in the C structures of CPython and NumPy 2, which a compiled entry point reads directly.

NumPy keeps them stable within a major version, so pyproject.toml caps it.
"""

HEAD = object.__basicsize__
TYPE = HEAD - 8
DATA, NDIM, SHAPE, DESCRIPTOR, FLAGS = (HEAD + offset for offset in (0, 8, 16, 40, 48))  # of an array
KIND, CHAR, BYTE_ORDER, ITEMSIZE = (HEAD + offset for offset in (8, 9, 10, 24))  # of its descriptor
C_CONTIGUOUS, ALIGNED = 0x1, 0x100  # among its flags
