"""The disk cache of compiled CPU kernels.

It takes the place of Numba's own, which misses an edit to a helper in another file, trusts a damaged
entry, and keeps a shared index that processes starting side by side can cross. Here each specialisation
is one file, replaced atomically, that begins with a digest of its contents and of everything it was built
from. An entry that does not match is a miss.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

PACKAGE = Path(__file__).resolve().parent.parent


def _fingerprint() -> bytes:
    settings = sorted(item for item in os.environ.items() if item[0] in _CODE_SETTINGS)
    digest = hashlib.sha256(repr((numba.__version__, llvmlite.__version__, np.__version__, settings)).encode())
    for folder in ("kernels", "ops"):
        for path in sorted((PACKAGE / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


_CODE_SETTINGS = {"NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE"}
FINGERPRINT = _fingerprint()


def _folders() -> list[Path]:
    """Where entries are looked for; the first folder that can be written takes new ones."""
    install = "opcli-" + hashlib.sha256(os.fsencode(PACKAGE)).hexdigest()[:12]
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, install)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [PACKAGE / "kernels" / "__pycache__", Path(home, "numba", install)]


class KernelCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def _file(self, signature: Any, codegen: Any) -> str:
        key = repr((str(signature), codegen.magic_tuple(), sys.implementation.cache_tag))
        return f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.kernel"

    @staticmethod
    def _seal(name: str, payload: bytes) -> bytes:
        return hashlib.sha256(FINGERPRINT + name.encode() + payload).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's loader first imports its whole library of implementations, a fifth of a second that
        # finished machine code has no use for.
        name = self._file(signature, context.codegen())
        for folder in _folders():
            try:
                entry = (folder / name).read_bytes()
            except OSError:
                continue
            if entry[:32] == self._seal(name, entry[32:]):
                return compiler.CompileResult._rebuild(context, *pickle.loads(entry[32:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        name = self._file(signature, result.codegen)
        payload = serialize.dumps(result._reduce())
        for folder in _folders():
            unfinished = folder / f"{uuid.uuid4().hex}.tmp"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(self._seal(name, payload) + payload)
                unfinished.replace(folder / name)
                return
            except OSError:
                with contextlib.suppress(OSError):
                    unfinished.unlink()
