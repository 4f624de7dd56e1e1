"""Compiles C to a shared library, once for each source."""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent


@cache
def library(source, *flags):
    digest = hashlib.sha256(repr((source, flags)).encode() + (HERE / "thread.h").read_bytes()).hexdigest()[:24]
    path = HERE / "__pycache__" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        command = ["cc", *flags, "-w", "-shared", "-fPIC", "-ffp-contract=off", f"-I{HERE}", "-xc", "-", "-lm"]
        subprocess.run([*command, "-o", unfinished := f"{path}.{os.getpid()}"], input=source, text=True, check=True)
        os.replace(unfinished, path)
    return str(path)
