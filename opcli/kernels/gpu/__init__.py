"""Runs kernels on a GPU. A CPU run imports none of it, and a GPU run imports Numba only to compile."""
