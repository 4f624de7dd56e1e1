"""safetensors, through its own library. Its metadata are the attributes."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

from opcli.errors import InputError
from opcli.host import Array
from opcli.storage.source import Container, Source, reading, require_scalar

TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    **{f"{kind}{bits}": f"{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
}


class Member(Source):
    gap = 1 << 20

    def __init__(self, label: str, path: Path, name: str, header: Any) -> None:
        if header.get_dtype() not in TYPES:
            raise InputError(f"{label} holds {header.get_dtype()}, which is not read. Save it as float32 or bfloat16")
        super().__init__(label, header.get_shape(), np.dtype(TYPES[header.get_dtype()]))
        self._path, self._name = path, name

    def read(self, start: int, stop: int) -> Array:
        if start == stop or self.nbytes == 0:
            return np.empty((stop - start, *self.shape[1:]), self.dtype)
        # The library maps the whole file. Opening it for each read keeps the pages from piling up.
        with reading(self.label), safe_open(self._path, "numpy") as file:
            return file.get_slice(self._name)[start:stop] if self.shape else file.get_tensor(self._name).reshape(1)


class Safetensors(Container):
    def __init__(self, path: Path, label: str) -> None:
        super().__init__(label, path)
        self._path, self._file = path, safe_open(path, "numpy")
        self._metadata = self._file.metadata() or {}

    def names(self) -> list[str]:
        return list(self._file.keys())

    def attributes(self) -> list[str]:
        return list(self._metadata)

    def attribute(self, name: str) -> Any:
        return self._metadata[name]

    def _open(self, name: str) -> Source:
        return Member(self.label_of(name), self._path, name, self._file.get_slice(name))

    def _value(self, name: str) -> Any:
        require_scalar(self.label_of(name), self.tensor(name).shape)
        return self.tensor(name).whole()
