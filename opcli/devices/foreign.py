"""A caller's arrays that are on a GPU already."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from opcli.devices.gpu import out_of_memory
from opcli.errors import InputError
from opcli.host import DType, arithmetic_dtype
from opcli.kernels import Fault
from opcli.kernels.gpu.card import DeviceArray, open_card
from opcli.kernels.gpu.launch import StreamLauncher, stream_of

DEFAULT_STREAM = 0


@cache
def _dtype_of(torch_dtype: object) -> DType:
    return arithmetic_dtype(str(torch_dtype).removeprefix("torch."))


def _not_contiguous(name: str) -> InputError:
    return InputError(f"{name} is on the GPU and is not contiguous. Pass a contiguous copy")


def _from_interface(name: str, value: Any) -> DeviceArray:
    try:
        interface = value.__cuda_array_interface__
        shape = tuple(interface["shape"])
        dtype = np.dtype(interface["typestr"])
        address = interface["data"][0]
    except (RuntimeError, TypeError, KeyError) as error:
        raise InputError(f"{name} cannot be read as a GPU array: {error}") from error
    dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if 0 not in shape and any(
        size > 1 and a != b for size, a, b in zip(shape, interface.get("strides") or dense, dense, strict=True)
    ):
        raise _not_contiguous(name)
    card = open_card(ordinal) if address and (ordinal := open_card().driver.ordinal_of(address)) else open_card()
    return DeviceArray(address, shape, dtype, value, card, interface.get("stream") or DEFAULT_STREAM)


def adopt(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], StreamLauncher | None]:
    """The tensors, with a `DeviceArray` for each one that is on a GPU; and a launcher, if any is.

    The work goes on the first one's stream: for PyTorch's tensors, its current one. It follows the others' streams.
    """
    adopted = dict(tensors)
    first = None
    torch = sys.modules.get("torch")
    current = None
    for name, value in adopted.items():
        if torch and isinstance(value, torch.Tensor) and value.is_cuda:
            if not value.is_contiguous():
                raise _not_contiguous(name)
            ordinal = value.get_device()
            if current is None:
                from opcli.devices.torch_internals import current_stream

                current = current_stream(ordinal)
            card = open_card(ordinal) if ordinal else open_card()
            value = DeviceArray(value.data_ptr(), tuple(value.shape), _dtype_of(value.dtype), value, card, current)
        elif type(value) is not DeviceArray:
            if isinstance(value, np.ndarray) or not hasattr(value, "__cuda_array_interface__"):
                continue
            value = _from_interface(name, value)
        adopted[name] = value
        if first is None:
            first = value
        if value.card is not first.card:
            raise InputError(f"{name} is on another GPU than the tensors before it")
        if value.stream != first.stream:
            with (driver := first.card.driver):
                driver.record(event := first.card.event(), value.stream)
                driver.follow(first.stream, event)
            first.card.events.append(event)
    return adopted, None if first is None else stream_of(first.card, first.stream)


@contextmanager
def in_place(launcher: StreamLauncher) -> Iterator[None]:
    """Surrounds a job on tensors that are on a card. After a failure its stream is drained, and its fault forgotten."""
    with launcher.driver:
        try:
            yield
        except BaseException as error:
            with suppress(Fault):
                launcher.wait()
            if isinstance(error, MemoryError) and "GPU" in str(error):
                raise out_of_memory(launcher.card) from error
            raise
