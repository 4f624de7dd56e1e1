"""PyTorch's CUDA tensors. A job on them takes all its memory from PyTorch's allocator, and so do its results."""

from functools import cache
from typing import Any

import numpy as np
import torch

from opcli.devices.gpu import not_contiguous
from opcli.devices.torch_internals import current_stream
from opcli.errors import InputError
from opcli.host import DType, Shape, named_dtype
from opcli.kernels.gpu.card import Card, DeviceArray, Stream, open_card
from opcli.kernels.gpu.launch import launcher_on


@cache
def _numpy_type(dtype: torch.dtype) -> DType:
    return named_dtype(str(dtype).removeprefix("torch."))


@cache
def _torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


class TorchStream(Stream):
    """PyTorch's current stream, for which its allocator hands out memory."""

    def __init__(self, card: Card, handle: int) -> None:
        super().__init__(card, handle)
        self.device = torch.device("cuda", card.driver.ordinal)

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        tensor = torch.empty(shape, dtype=_torch_type(dtype), device=self.device)
        return DeviceArray(tensor.data_ptr(), shape, dtype, tensor, self)


def adopted(name: str, tensor: torch.Tensor) -> DeviceArray:
    if not tensor.is_contiguous():
        raise not_contiguous(name)
    try:
        dtype = _numpy_type(tensor.dtype)
    except TypeError as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from error
    ordinal = tensor.get_device()
    stream = launcher_on(open_card(ordinal), current_stream(ordinal), TorchStream).stream
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor, stream)


def as_tensor(array: Any) -> torch.Tensor:
    """A result as a tensor over its own memory. It is no view, as autograd would not let that be changed in place."""
    owner = array.owner
    dtype = _torch_type(np.dtype(array.dtype))
    if owner.shape == array.shape and owner.dtype is dtype:
        return owner
    first = (array.address - owner.data_ptr()) // array.itemsize
    return owner.new_empty(0, dtype=dtype).set_(owner.untyped_storage(), first, array.shape)
