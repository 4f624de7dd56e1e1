"""Compiles kernels with Numba and numba-cuda. Nothing imports it while the cache has what is needed."""
