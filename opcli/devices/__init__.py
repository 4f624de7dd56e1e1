"""Where kernels run. A device takes blocks from the engine and gives them back with their outputs filled."""

from typing import Any

from opcli.devices.device import Device
from opcli.errors import InputError
from opcli.host.clock import phase
from opcli.kernels.launch import Threads

DEVICES = ("cpu", "gpu")


def open_device(name: str, threads: int | None, resident: Any = None) -> Device:
    """`resident` is the launcher for the GPU on which the tensors lie, if they do."""
    if name not in DEVICES:
        raise InputError(f"there is no device {name!r}. The devices are {' and '.join(DEVICES)}")
    if name == "cpu":
        return Device(Threads(threads))
    with phase("compile"):
        from opcli.devices.gpu import Gpu
        from opcli.kernels.gpu.card import open_card
        from opcli.kernels.gpu.launch import launcher_on

        return Gpu(resident or launcher_on(card := open_card(), card.kernels), threads)
