"""NVIDIA's libraries on this machine: whether they fit the driver and each other, and the step to machine code."""

import importlib.util
import re
from functools import cache
from typing import Any, NamedTuple

from opcli.errors import InputError

EXTRAS = {12: "gpu-cu12", 13: "gpu"}
TOO_NEW = re.compile(r"Unsupported \.version [\d.]+; current version is '([\d.]+)'")


class Linked(NamedTuple):
    image: bytes
    log: str
    """It gives the registers that the kernel takes, and what it spills."""


@cache
def versions() -> tuple[str, tuple[int, int]]:
    """Those of cuda.bindings and of nvJitLink. Code that one toolkit has built may not load under another."""
    from cuda import bindings
    from cuda.bindings import nvjitlink

    return bindings.__version__, nvjitlink.version()


def driver_api() -> Any:
    """cuda.bindings' driver, if the driver is of the toolkit's major version or a later one."""
    if importlib.util.find_spec("numba_cuda") is None:
        raise InputError("numba-cuda is not installed. Install opcli with the extra [gpu] or [gpu-cu12]")
    from cuda.bindings import driver

    major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    of_bindings, of_linker = versions()
    if 0 < major < (needed := max(int(of_bindings.partition(".")[0]), of_linker[0])):
        other = f", or install opcli with the extra [{EXTRAS[major]}], in a new environment" if major in EXTRAS else ""
        raise InputError(
            f"the driver runs CUDA {major}.{minor}, and the installed libraries are CUDA {needed}'s. "
            f"Upgrade the driver{other}"
        )
    return driver


def _link(ptx: bytes, capability: tuple[int, int]) -> Linked:
    """The image is empty if it fails."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(2, ["-arch=sm_{}{}".format(*capability), "-verbose"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel.ptx")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError:
        image = bytearray()
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return Linked(bytes(image), log.rstrip(b"\0").decode(errors="replace"))


def link(ptx: bytes, capability: tuple[int, int]) -> Linked:
    """PTX as machine code. A driver would do this too, but only for PTX that is no newer than itself.

    NVVM stamps its own version on the PTX, and may be newer than nvJitLink. The kernels use no recent instruction, so
    they can bear the older stamp.
    """
    linked = _link(ptx, capability)
    if not linked.image and (known := TOO_NEW.search(linked.log)):
        linked = _link(re.sub(rb"\.version [\d.]+", f".version {known[1]}".encode(), ptx, count=1), capability)
    if not linked.image:
        major, minor = versions()[1]
        raise InputError(
            f"nvJitLink {major}.{minor} cannot build a kernel for sm_{capability[0]}{capability[1]}: "
            f"{' '.join(linked.log.split())}\nInstall an nvJitLink and an NVVM of one release, as with: "
            f"pip install 'cuda-toolkit[nvjitlink,{'nvvm' if major > 12 else 'nvcc'}]=={major}.{minor}.*'"
        )
    return linked
