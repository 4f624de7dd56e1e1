"""The processor that CPU kernels are compiled for and linked on."""

import os
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opcli.host.clock import phase
from opcli.kernels.cache import building


class Linker(NamedTuple):
    binding: Any
    """That of llvmlite."""
    jit: Any
    features: str
    target: tuple[str, ...]
    """All that code must have been built for to run here."""


@cache
def linker() -> Linker:
    from llvmlite import __version__, binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    host = binding.get_process_triple(), binding.get_host_cpu_name(), features
    jit = binding.create_lljit_compiler(use_jit_link=True)  # which keeps a kernel's constants near its code
    return Linker(binding, jit, features, (__version__, np.__version__.partition(".")[0], *host))


def has_feature(name: str) -> bool:
    """Whether kernels are compiled for a processor that has this feature, by LLVM's name for it."""
    with phase("compile"), building:
        features = linker().features
    return f"+{name}" in os.environ.get("NUMBA_CPU_FEATURES", features).split(",")
