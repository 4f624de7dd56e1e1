"""What the engine asks of a device."""

from collections.abc import Callable, Mapping
from typing import Any

from opcli.kernels.launch import Launcher
from opcli.ops.job import Block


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
