"""An HDF5 dataset that is read through h5py."""

import math
from typing import Any

import numpy as np
from h5py import h5d, h5s

from opcli.host import Array, DType, buffers
from opcli.storage.hdf5_filters import Pipeline
from opcli.storage.source import PLAIN, Access, Source, reading


class Library(Source):
    """`reverse` gives the axes in the opposite order, as MATLAB shows them."""

    gap = 64 << 10
    is_direct = False

    def __init__(self, dataset: Any, label: str, reverse: bool, dtype: DType, as_stored: Any) -> None:
        super().__init__(label, dataset.shape[:: -1 if reverse else 1], dtype)
        self.dataset = dataset
        self.reverse = reverse
        self._as_stored = as_stored
        self.is_plain = as_stored is not None
        """Whether its bytes in the file are those of its type."""
        self.pipeline: Pipeline | None = None
        self.sources: list[Any] = []
        """The datasets behind a virtual one, held open."""
        self._sources_checked = False

    def _check_chunks(self, box: list[slice]) -> None:
        if self.pipeline:
            self.pipeline.check(self.dataset, box)
        if not self._sources_checked:
            for source in self.sources:
                if source.chunks:
                    Pipeline.of(source.id).check(source.id, [slice(0, size) for size in source.shape])
            self._sources_checked = True

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.box((slice(start, stop),), access)

    def box(self, index: tuple[slice, ...], access: Access) -> Array:
        shape = self.shape or (1,)
        order = -1 if self.reverse else 1
        parts = [*index, *(slice(0, size) for size in shape[len(index) :])][::order]
        values = buffers.empty(tuple(part.stop - part.start for part in parts), self.dtype)
        with reading(self.label):
            spaces = h5s.ALL, h5s.ALL
            if values.size and values.size != math.prod(shape):
                spaces = h5s.create_simple(values.shape), self.dataset.get_space()
                spaces[1].select_hyperslab(tuple(part.start for part in parts), values.shape)
            if values.size:
                self._check_chunks(parts)
                values.view(np.uint8)[...] = 0  # HDF5 may leave what was never written as it finds it
                self.dataset.read(*spaces, values, self._as_stored)
        return values.T if self.reverse else values

    def unwritten(self) -> int:
        properties = self.dataset.get_create_plist()
        if properties.get_layout() == h5d.CHUNKED:
            return max(
                self.nbytes - self.dataset.get_num_chunks() * math.prod(properties.get_chunk()) * self.dtype.itemsize, 0
            )
        is_elsewhere = properties.get_layout() == h5d.VIRTUAL or properties.get_external_count()
        return 0 if is_elsewhere or self.dataset.get_storage_size() else self.nbytes
