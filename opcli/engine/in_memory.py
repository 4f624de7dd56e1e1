"""From arrays to arrays."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from opcli.devices import Device, open_device
from opcli.engine import tables
from opcli.engine.bind import Binding
from opcli.engine.execute import Execution
from opcli.engine.plan import make_plan
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host.clock import Clock
from opcli.storage.arrays import Arrays
from opcli.storage.files import Files

BUDGET = 8 << 30  # arrays that need no conversion cost nothing to slice, so blocks may be large


def prepare(request: Request, tensors: Mapping[str, Any], device: Device | None = None) -> Callable[[], dict[str, Any]]:
    """Check and plan once. Each call of the result evaluates the tensors' values as they then are."""
    if not isinstance(tensors, Mapping):
        raise InputError(f"the tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
    device = device or open_device(request.device, request.thread_count, Clock())
    arrays, sink_type = device.adopt(tensors)
    if request.memory == BUDGET and device.budget and not sink_type.on_device:
        request = replace(request, memory=device.budget)
    files = Files()
    with device.guard():
        plan = make_plan(Binding(request, Arrays(arrays), files), device.clock)

    def evaluate() -> dict[str, Any]:
        with files, device.guard():
            tables.narrow(plan)
            sink = sink_type(plan.layouts())
            Execution(plan, device, sink).run()
            return sink.arrays()

    return evaluate
