"""Runs a program on blocks. It knows nothing of spellings, of Click or of Dask."""
