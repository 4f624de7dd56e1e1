"""Runs the PTX that numba-cuda compiled on the CPU, below NVIDIA's real Python libraries.

stubs.py builds the C library that those call, whose functions are in api.py. runner.py keeps the memory and the
streams, translate.py turns a kernel into C, and runtime.c runs its threads and watches their accesses.
docs/gpu.md says what this proves and what only a card can.
"""
