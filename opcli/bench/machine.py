"""This machine: what it is, and how fast its memory was just now."""

import contextlib
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from opcli.host import Array, buffers, memory
from opcli.host.clock import Clock
from opcli.host.threads import usable_cores
from opcli.kernels.jit import kernel
from opcli.kernels.launch import Threads
from opcli.kernels.simd import LANES, cast, load_whole, prefetch_vector, store, stream
from opcli.version import VERSION

PROBE = 512 << 20  # bytes; well beyond any cache


@dataclass(frozen=True)
class Bandwidth:
    """In GB/s."""

    read: float
    write: float

    def floor(self, read: int, written: int) -> float:
        """The seconds that moving these bytes takes at least."""
        return (read / self.read + written / self.write) / 1e9


@kernel
def _read(start: int, stop: int, probe: Array, sink: Array) -> None:
    total = cast(0, probe)
    for at in range(start * LANES, stop * LANES, LANES):
        prefetch_vector(probe, 0, at + 1024)
        total += load_whole(probe, 0, at)
    store(sink, 0, 0, total)


@kernel
def _write(start: int, stop: int, probe: Array, sink: Array) -> None:
    for at in range(start * LANES, stop * LANES, LANES):
        stream(probe, 0, at, 1)


def median_seconds(timed: Callable[[], float], times: int = 9) -> float:
    timed()
    return statistics.median(timed() for _ in range(times))


def wall(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def cpu_bandwidth(threads: int) -> Bandwidth:
    vectors = min(PROBE, memory.available() // 4) // (4 * LANES)
    probe, cpu = buffers.zeros((1, vectors * LANES), np.float32), Threads(threads, Clock())
    args = vectors, 4 * LANES, probe, np.empty((1, LANES), np.float32)
    write = median_seconds(lambda: wall(lambda: cpu.run(_write, *args)))
    read = median_seconds(lambda: wall(lambda: cpu.run(_read, *args)))
    return Bandwidth(probe.nbytes / read / 1e9, probe.nbytes / write / 1e9)


def describe(packages: list[str]) -> dict[str, object]:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(" \t:")
    versions = {"opcli": VERSION, "python": platform.python_version()}
    for package in dict.fromkeys(["numpy", "numba", *packages]):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    from llvmlite import binding

    return {
        "cpu": f"{cpu} ({binding.get_host_cpu_name()})",
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
