"""Writes safetensors. Each row has its place from the start, and the header comes last, in room that is kept for it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opcli.host import named_dtype
from opcli.storage.atomic import Unfinished
from opcli.storage.safetensors import TYPES
from opcli.storage.sink import TOTALS, Contents, RawSink, write_at

ALIGNMENT = 64  # bytes


def _header(entries: Mapping[str, Any], attributes: Mapping[str, Any]) -> bytes:
    return json.dumps({"__metadata__": {name: str(value) for name, value in attributes.items()}, **entries}).encode()


@contextmanager
def writing(contents: Contents, file: Unfinished) -> Iterator[RawSink]:
    types = {named_dtype(dtype): name for name, dtype in TYPES.items()}
    entries: dict[str, Any] = {}
    end = 0
    # The format allows no gaps, so the widest types come first, and each tensor is aligned.
    for name, layout in sorted(contents.layouts.items(), key=lambda pair: -pair[1].dtype.itemsize):
        entries[name] = {
            "dtype": types[layout.dtype],
            "shape": layout.shape,
            "data_offsets": [end, end + layout.nbytes],
        }
        end += layout.nbytes
    longest = _header(entries, {**contents.attributes, **dict.fromkeys(TOTALS, 2**63)})
    start = -(-(8 + len(longest)) // ALIGNMENT) * ALIGNMENT
    os.ftruncate(file.fd, start + end)
    sink = RawSink(contents.layouts, file, {name: start + entry["data_offsets"][0] for name, entry in entries.items()})
    yield sink
    header = _header(entries, {**contents.attributes, **sink.totals}).ljust(start - 8)
    write_at(file.fd, 0, len(header).to_bytes(8, "little") + header)
