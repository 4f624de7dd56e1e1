"""Runs the PTX that numba-cuda compiled on the CPU, behind a stand-in for the CUDA driver.

translate.py turns a kernel into C, runtime.c runs its threads and watches their accesses, and driver.py keeps the
streams. docs/gpu.md says what this proves and what only a card can.
"""
