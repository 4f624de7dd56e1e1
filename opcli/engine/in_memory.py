"""From arrays to arrays. A first call goes the way of a file, and leaves a `Direct` for the calls that are like it."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from opcli import ops
from opcli.devices import Device, open_device
from opcli.engine.bind import Binding
from opcli.engine.direct import Direct
from opcli.engine.prepare import Prepared, prepare, with_table_rows
from opcli.engine.report import layouts
from opcli.engine.request import Request
from opcli.engine.stream import Stream
from opcli.errors import InputError, UnusedWarning
from opcli.host.memory import parse_size
from opcli.kernels.launch import HOST
from opcli.storage.arrays import Arrays, ArraySink
from opcli.storage.files import Files

BUDGET = 8 << 30  # arrays that need no conversion cost nothing to slice, so blocks may be large
MOST_KINDS, MOST_PLANS = 256, 32

_direct: dict[Any, list[Direct]] = {}
"""By the call's settings and its tensors' names. A plan holds no array, and nothing here knows one by its identity."""


def _as_arguments(text: str) -> str:
    """A message that names flags, for a caller who has arguments."""
    switches = {a.name for op in ops.operators() for a in op.attributes if a.type is bool} | {"grad_ones"}
    known = (
        {a.name for op in ops.operators() for a in op.attributes} | switches | {"memory", "device", "uint16", "ignore"}
    )

    def argument(found: re.Match[str]) -> str:
        name, value = found[2].replace("-", "_"), found[3] or ""
        if name not in known:
            return found[0]
        if name in switches:
            return f"{name}={not found[1]}{value}"
        if name == "ignore":
            return f"ignore=[{value.strip()!r}]"
        is_value = re.fullmatch(r" (-?\d+|[A-Z]+|cpu|bfloat16|integer)", value)
        return (
            f"{name}={value.strip() if value[-1].isdigit() and name != 'uint16' else repr(value.strip())}"
            if is_value
            else name + value
        )

    text = re.sub(
        r" \(--[a-z-]+\)", "", re.sub(r"(Choose one|Choose|Bind it)(, as)? with --input \S+", r"\1 by its name", text)
    )
    return re.sub(r"--(no-)?([a-z][a-z0-9-]*)( [-\w@]*\w)?", argument, text)


@cache
def _derived() -> frozenset[str]:
    return frozenset(a.name for op in ops.operators() for a in op.attributes if a.derive)


def _warn(unused: list[str]) -> None:
    warnings.warn(f"opcli.run() does not use {', '.join(unused)}", UnusedWarning, stacklevel=4)


def bind(request: Request, tensors: Mapping[str, Any], files: Files) -> Prepared:
    return prepare(Binding(request, Arrays(tensors), files))


def _stream(request: Request, tensors: Mapping[str, Any], resident: Any) -> tuple[dict[str, Any], Prepared]:
    if resident is None:
        device: Device = open_device(request.device, request.threads)
        request = replace(request, memory=device.budget) if request.memory == BUDGET and device.budget else request
    else:
        from opcli.devices.gpu import Gpu

        device = Gpu(resident.card, resident.stream, request.threads)
    with Files() as files, device:
        prepared = bind(request, tensors, files)
        bound = with_table_rows(prepared.bound)
        sink = ArraySink(layouts(bound), HOST if resident is None else device.launcher)
        Stream(bound, device).run(sink)
        return sink.arrays(), prepared


def evaluate(
    operator: str, tensors: Mapping[str, Any], options: tuple[Any, ...], attrs: dict[str, Any], quiet: bool = False
) -> dict[str, Any]:
    """`options` is (grad, grad_ones, device, threads, memory, compat, uint16, ignore, unwanted)."""
    if type(tensors) is not dict and not isinstance(tensors, Mapping):
        raise InputError(f"the tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
    try:
        resident = None
        if options[2] == "gpu":
            from opcli.devices.foreign import adopt

            tensors, resident = adopt(tensors)
        late = {name: attrs[name] for name in _derived().intersection(attrs)} if attrs else attrs
        key: Any = operator, options, *tensors, *(attrs | dict.fromkeys(late) if late else attrs).items()
        try:
            known = _direct.get(key, ())
        except TypeError:  # an attribute is a list
            known, key = (), None
        for direct in known:
            if (results := direct.run(tensors, late, resident)) is not None:
                if direct.unused and not quiet:
                    _warn(direct.unused)
                return results
        grad, grad_ones, device, threads, memory, compat, uint16, ignore, unwanted = options
        for name, value in tensors.items() if device != "gpu" else ():
            if not isinstance(value, np.ndarray) and hasattr(value, "__cuda_array_interface__"):
                raise InputError(f'{name} is on a GPU. Give device="gpu", or copy it to the host')
        budget = BUDGET if memory is None else parse_size(memory)
        request = Request(
            operator, grad, grad_ones, attrs, (), (), ignore, device, threads, budget, compat, False, uint16, unwanted
        )
        results, prepared = _stream(request, tensors, resident)
        unused = [name for name in prepared.unused_tensors if name not in ignore]
        if unused and not quiet:
            _warn(unused)
        if key and memory is None and (direct := Direct.of(prepared, tensors, unused)):  # type: ignore[assignment]
            if len(_direct) >= MOST_KINDS:
                _direct.clear()
            _direct[key] = [direct, *(other for other in known[: MOST_PLANS - 1] if other.plan != direct.plan)]
        return results
    except InputError as error:
        error.args = (_as_arguments(str(error)),)
        raise


def run(request: Request, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """For the checks and the benchmark, which know that some of their tensors are not used."""
    options: tuple[Any, ...] = (
        request.grad,
        request.grad_ones,
        request.device,
        request.threads,
        None,
        request.compat,
        None,
        (),
        frozenset(),
    )
    return evaluate(
        request.name,
        tensors,
        options,
        {name: value for name, value in request.flags.items() if value is not None},
        True,
    )
