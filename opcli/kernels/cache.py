"""The disk cache of compiled kernels: object code for the CPU, and PTX for the GPU.

Each specialisation is one file, replaced atomically, that begins with a digest of its contents and of everything
that it was built from. An entry that does not match is a miss. So starts side by side are safe, a damaged entry
is rebuilt, and no entry outlives an edit to a kernel or to a function that it calls.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from functools import cache

from opcli.host.forks import process_lock
from opcli.kernels.signature import Kernel

PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
SETTINGS = "NUMBA_OPT", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"

building = process_lock()
"""Held while a kernel is compiled or loaded."""


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@cache
def _shared_sources() -> bytes:
    digest = hashlib.sha256()
    for top in ("kernels", "ops"):
        for folder, below, files in os.walk(os.path.join(PACKAGE, top)):
            below[:] = sorted(set(below) - {"__pycache__"})
            for name in sorted(name for name in files if name.endswith(".py")):
                digest.update(_read(os.path.join(folder, name)))
    return digest.digest()


def _folders() -> list[str]:
    """Where entries are looked for. The first folder that can be written takes new ones."""
    install = "opcli-" + hashlib.sha256(os.fsencode(PACKAGE)).hexdigest()[:12]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [os.path.join(chosen, install)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [os.path.join(PACKAGE, "kernels", "__pycache__"), os.path.join(home, "numba", install)]


def _save(name: str, entry: bytes) -> None:
    for folder in _folders():
        unfinished = os.path.join(folder, f"{os.urandom(16).hex()}.tmp")
        try:
            os.makedirs(folder, exist_ok=True)
            with open(unfinished, "wb") as file:
                file.write(entry)
            return os.replace(unfinished, os.path.join(folder, name))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)


def cached(kernel: Kernel, variant: object, build: Callable[[], bytes]) -> bytes:
    """The code of `kernel` for `variant`, which names the argument types and the processor."""
    key = repr((variant, sys.implementation.cache_tag, [os.environ.get(name) for name in SETTINGS]))
    name = f"{kernel.__module__}.{kernel.__qualname__}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.kernel"
    origin = _shared_sources() + _read(kernel.__code__.co_filename) + name.encode()
    for folder in _folders():
        with contextlib.suppress(OSError):
            entry = _read(os.path.join(folder, name))
            if entry[:32] == hashlib.sha256(origin + entry[32:]).digest():
                return entry[32:]
    code = build()
    _save(name, hashlib.sha256(origin + code).digest() + code)
    return code
