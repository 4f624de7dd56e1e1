"""Verdicts on results: the gradient check, compare, inspect and the conformance cases."""
