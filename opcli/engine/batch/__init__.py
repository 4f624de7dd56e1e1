"""Files in and files out: many inputs, resuming, and Dask."""
