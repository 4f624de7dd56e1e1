"""Where kernels run. A device takes blocks from the engine and gives them back with their outputs filled."""

from collections.abc import Callable, Mapping
from typing import Any

from opcli.errors import InputError
from opcli.host.clock import phase
from opcli.kernels.launch import Launcher, Threads
from opcli.ops.job import Block

DEVICES = ("cpu", "gpu")


class Device:
    """The CPU, whose kernels work on the engine's own arrays. A run happens inside `with`."""

    name = "cpu"
    lag = 0
    """How many blocks may be started before the oldest is waited for."""
    budget = 0
    """The bytes for the blocks of arrays in host memory, if they have to be copied."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        pass

    def start(self, kernels: Callable[[Block], None], block: Block, outputs: Mapping[str, bool]) -> Callable[[], None]:
        """Begin a block, whose `outputs` say if they start as zeros. The result waits for them, or raises `Fault`."""
        return lambda: kernels(block)

    def seconds(self) -> dict[str, float]:
        """Times that the device measures itself, in place of the host's."""
        return {}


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
