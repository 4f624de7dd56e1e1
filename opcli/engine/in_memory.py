"""From arrays to arrays."""

from collections.abc import Mapping
from typing import Any

from opcli.devices import Device, open_device
from opcli.engine import tables
from opcli.engine.bind import Binding
from opcli.engine.execute import Execution
from opcli.engine.plan import Plan, make_plan
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.host.clock import Clock
from opcli.storage.arrays import Arrays, ArraySink
from opcli.storage.files import Files

BUDGET = 8 << 30  # arrays that need no conversion cost nothing to slice, so blocks may be large


def evaluate(plan: Plan, device: Device, sink_type: type[ArraySink] = ArraySink) -> dict[str, Any]:
    tables.narrow(plan, device)
    sink = sink_type(plan.layouts())
    Execution(plan, device, sink).run()
    return sink.arrays()


def run_arrays(request: Request, tensors: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(tensors, Mapping):
        raise InputError(f"the tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
    device = open_device(request.device, request.thread_count, Clock())
    arrays, sink_type = device.adopt(tensors)
    with Files() as files, device.guard():
        return evaluate(make_plan(Binding(request, Arrays(arrays), files)), device, sink_type)
