"""A caller's arrays that are on the GPU already, and results that stay there."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from opcli.errors import InputError
from opcli.host import Array
from opcli.kernels.gpu import BLOCK
from opcli.kernels.gpu.launch import download, fill, flat, is_on_device, shaped
from opcli.storage.arrays import ArraySink
from opcli.storage.sink import Layout
from opcli.storage.source import Source


class DeviceSource(Source):
    in_memory = True

    def __init__(self, label: str, array: Any) -> None:
        super().__init__(label, tuple(array.shape), array.dtype)
        if not array.is_c_contiguous():
            raise InputError(f"{label} is on the GPU and is not contiguous. Pass a contiguous copy")
        self.on_device = shaped(flat(array), (self.rows, self.width))

    def read(self, start: int, stop: int) -> Array:
        if start == stop or self.nbytes == 0:
            return np.empty((stop - start, *self.shape[1:]), self.dtype)
        return download(self.on_device[start:stop]).reshape(stop - start, *self.shape[1:])

    def take(self, rows: Array) -> Array:
        self.gap = self.nbytes  # few large copies beat many small ones
        return super().take(rows)


def as_source(name: str, value: Any) -> Any:
    try:
        if not is_on_device(value) and hasattr(value, "__cuda_array_interface__"):
            value = cuda.as_cuda_array(value)
    except (RuntimeError, TypeError, AttributeError, NotImplementedError) as error:
        raise InputError(f"{name} cannot be read as a GPU array: {error}") from error
    return DeviceSource(name, value) if is_on_device(value) else value


class DeviceSink(ArraySink):
    on_device = True

    def allocate(self, layout: Layout) -> Any:
        matrix = cuda.device_array((layout.rows, layout.width), layout.dtype)
        if layout.zeroed and matrix.size:
            fill[min(-(-matrix.size // BLOCK), 4096), BLOCK](flat(matrix), layout.dtype.type(0))
        return matrix

    def view(self, name: str, start: int, stop: int) -> Any:
        if name not in self._matrices:  # the device zeroes each block that needs it
            self._matrices[name] = self.allocate(replace(self.layouts[name], zeroed=False))
        return super().view(name, start, stop)

    def write(self, name: str, start: int, rows: Any) -> None:
        if is_on_device(rows):
            self._matrices[name] = rows
        elif rows.size:
            flat(self._matrix(name)[start : start + len(rows)]).copy_to_device(np.ascontiguousarray(rows).reshape(-1))

    def source(self, name: str) -> Source:
        return DeviceSource(name, self.arrays()[name])

    def arrays(self) -> dict[str, Any]:
        """A scalar, such as W@GRAD@HEIGHT, comes to the host."""
        cuda.synchronize()
        return {
            name: shaped(flat(self._matrix(name)), layout.shape)
            if layout.shape
            else download(self._matrix(name)).reshape(())
            for name, layout in self.layouts.items()
        }
