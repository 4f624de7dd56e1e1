"""Nameless temporary files.

They are never written through a mapping, and a hole is never read through one: on a full disk either raises SIGBUS.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.host import Array, DType, Shape
from opcli.storage.raw import LocalBytes
from opcli.storage.sink import read_at, write_at
from opcli.storage.versions import Version


class Scratch(LocalBytes):
    """`view` is for bytes that were written. `read` takes any range."""

    def __init__(self, label: str, folder: Path | None = None) -> None:
        """`label` says what the file is for. It lies in `folder`, or else in the temporary folder."""
        self._label = label
        self._folder = folder
        with self._refusing(), tempfile.TemporaryFile(dir=folder) as file:
            super().__init__(Version(Path(label), os.dup(file.fileno())))
        self.version = None

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._folder or tempfile.tempdir or "the temporary folder"
            fix = "" if self._folder else ". Set TMPDIR to a folder with room"
            raise InputError(f"{self._label} needs a scratch file in {folder}: {error.strerror}{fix}") from error

    def write(self, offset: int, data: Any) -> None:
        """`data` is bytes, or an array in C order."""
        data = data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else data
        with self._refusing():
            write_at(self.fd, offset, data)
        self.size = max(self.size, offset + len(data))

    def append(self, data: Any) -> None:
        self.write(self.size, data)

    def read(self, offset: int, shape: Shape, dtype: DType) -> Array:
        """A copy, with zeros where nothing was written."""
        with self._refusing():
            return read_at(self.fd, offset, shape, dtype)
