"""This machine: what it is, and how fast its memory was just now."""

import contextlib
import platform
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from opcli.host import Array, buffers, memory
from opcli.host.threads import usable_cores
from opcli.kernels import LANES
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import cast, load_whole, store, stream
from opcli.version import VERSION

PROBE = 512 << 20  # bytes; well beyond any cache


@dataclass(frozen=True)
class Bandwidth:
    """The best rates that were seen, in GB/s. A copy counts what it reads and what it writes."""

    read: float
    write: float
    copy: float

    def floor(self, read: int, written: int) -> float:
        """The seconds that moving these bytes takes at least. Reads and writes may overlap."""
        return max(read / self.read, written / self.write, (read + written) / max(astuple(self))) / 1e9

    def __or__(self, other: "Bandwidth") -> "Bandwidth":
        return Bandwidth(*map(max, astuple(self), astuple(other)))


def _read(start: int, stop: int, probe: Array, sink: Array) -> None:
    total = cast(0, probe)
    for at in range(start * LANES, stop * LANES, LANES):
        total += load_whole(probe, 0, at)
    store(sink, 0, 0, total)


def _write(start: int, stop: int, probe: Array, sink: Array) -> None:
    for at in range(start * LANES, stop * LANES, LANES):
        stream(probe, 0, at, 1)


def _copy(start: int, stop: int, probe: Array, sink: Array) -> None:
    """The first half of the probe to the second."""
    for at in range(start // 2 * LANES, stop // 2 * LANES, LANES):
        stream(probe, 0, at + probe.shape[1] // 2, load_whole(probe, 0, at))


def best_seconds(timed: Callable[[], float], times: int = 5) -> float:
    return min(timed() for _ in range(times))


def wall(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def cpu_bandwidth(threads: int) -> Bandwidth:
    vectors = min(PROBE, memory.available() // 4) // (8 * LANES) * 2
    probe = buffers.zeros((1, vectors * LANES), np.float32)
    cpu = Threads(threads)

    def rate(loop: Callable[..., None]) -> float:
        call = partial(cpu.run, loop, vectors, 4 * LANES, probe, np.empty((1, LANES), np.float32))
        return probe.nbytes / best_seconds(partial(wall, call)) / 1e9

    return Bandwidth(write=rate(_write), read=rate(_read), copy=rate(_copy))  # unwritten pages would all be one page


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
