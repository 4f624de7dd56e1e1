"""A caller's arrays that are on a GPU already."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from opcli.devices.gpu import not_contiguous, out_of_memory
from opcli.errors import InputError
from opcli.kernels import Fault
from opcli.kernels.gpu import driver
from opcli.kernels.gpu.card import DeviceArray, Stream, needing_a_gpu, open_card
from opcli.kernels.gpu.launch import StreamLauncher, launcher_on

T = TypeVar("T")


def _from_interface(name: str, value: Any) -> Any:
    """An empty array lies nowhere, so it becomes one of the host's."""
    try:
        interface = value.__cuda_array_interface__
        shape = tuple(interface["shape"])
        dtype = np.dtype(interface["typestr"])
        address = interface["data"][0]
    except (RuntimeError, TypeError, KeyError) as error:
        raise InputError(f"{name} cannot be read as a GPU array: {error}") from error
    if 0 in shape:
        return np.empty(shape, dtype)
    dense = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if any(size > 1 and a != b for size, a, b in zip(shape, interface.get("strides") or dense, dense, strict=True)):
        raise not_contiguous(name)
    with needing_a_gpu():
        ordinal = driver.ordinal_of(address)
    return DeviceArray(
        address, shape, dtype, value, launcher_on(open_card(ordinal), interface.get("stream") or 0).stream
    )


def _follow(launcher: StreamLauncher, name: str, stream: Stream, handle: int) -> None:
    card = launcher.card
    if stream.card is not card:
        raise InputError(f"{name} is on another GPU than the tensors before it")
    if handle != launcher.handle:
        with card.driver:
            card.driver.record(event := card.event(), handle)
            card.driver.follow(launcher.handle, event)
        card.events.append(event)


def adopt(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], StreamLauncher | None]:
    """The tensors, with a `DeviceArray` for each one that is on a GPU; and a launcher, if any is.

    The work goes on the first one's stream: for PyTorch's tensors, its current one. It follows the others' streams.
    """
    adopted = dict(tensors)
    launcher = None
    torch = sys.modules.get("torch")
    for name, value in adopted.items():
        if type(value) is DeviceArray:
            handle = value.stream.reach()
        elif torch and isinstance(value, torch.Tensor):
            if not value.is_cuda:
                continue
            adopted[name] = value = _torch_memory().adopted(name, value)
            handle = value.stream.handle
        elif isinstance(value, np.ndarray) or not hasattr(value, "__cuda_array_interface__"):
            continue
        else:
            adopted[name] = value = _from_interface(name, value)
            if type(value) is not DeviceArray:
                continue
            handle = value.stream.handle
        if launcher is None:
            launcher = launcher_on(value.stream.card, handle, type(value.stream))
        elif value.stream is not launcher.stream:
            _follow(launcher, name, value.stream, handle)
        if value.stream is not launcher.stream:
            adopted[name] = DeviceArray(value.address, value.shape, value.dtype, value.owner, launcher.stream)
    return adopted, launcher


@cache
def _torch_memory() -> Any:
    from opcli.devices import torch_memory

    return torch_memory


def in_place(launcher: StreamLauncher, job: Callable[..., T], *args: Any) -> T:
    """Run a job on tensors that are on a card. After a failure its stream is drained, and its fault forgotten."""
    with launcher.driver:
        launcher.stream.borrower = get_ident()
        try:
            return job(*args)
        except BaseException as error:
            with suppress(Fault):
                launcher.wait()
            if isinstance(error, MemoryError) and "GPU" in str(error):
                raise out_of_memory(launcher.card) from error
            raise
        finally:
            launcher.stream.borrower = 0
