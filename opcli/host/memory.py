"""Sizes in bytes, and how many of them this process can have."""

import contextlib
import math
import os
import re
import resource
from pathlib import Path

from opcli.errors import InputError, Words

UNITS = "KMGTPE"
SMALL = 64 << 20  # not worth asking the system about


def parse_size(text: str | int) -> int:
    """`64M` or `1.5GB` in bytes. Units are powers of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*([KMGT]?)(?:I?B)?", str(text).strip().upper())
    size = int(float(match[1]) * 1024 ** (UNITS.index(match[2]) + 1 if match[2] else 0)) if match else 0
    if size < 1:
        raise InputError(f"{text!r} is not a size; write it as 64M or 2G")
    return size


def format_size(size: float) -> str:
    power = min(int(math.log10(size)) // 3, len(UNITS)) if size >= 1000 else 0
    return f"{size / 1000**power:.3g} {UNITS[power - 1]}B".replace("KB", "kB") if power else f"{size:.0f} B"


def _kilobytes(path: str, field: str) -> int:
    return int(Path(path).read_text().partition(f"{field}:")[2].split()[0]) << 10


def available() -> int:
    """Bytes that may still be allocated: the least that the machine, a container and `ulimit` allow."""
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError, IndexError):
        room.append(_kilobytes("/proc/meminfo", "MemAvailable"))
        for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            cap = resource.getrlimit(limit)[0]
            if cap != resource.RLIM_INFINITY:
                room.append(cap - _kilobytes("/proc/self/status", used))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError, IndexError):
            room.append(int(Path(path).read_text()) - _kilobytes("/proc/self/status", "RssAnon"))
    return max(min(room), 0)


def require(size: int, *what: Words) -> None:
    """Refuse, before allocating it, what cannot fit."""
    if size > SMALL and size > (room := available()):
        raise InputError(*what, f" needs {format_size(size)} of memory, and {format_size(room)} is available")
