"""Benchmarks: each result is checked, then timed in turns with its peers, beside the machine's limits."""
