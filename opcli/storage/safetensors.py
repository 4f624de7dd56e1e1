"""safetensors: the length of a JSON header, that header, and the tensors one after another. They are mapped."""

import json
from typing import Any

from opcli.errors import Damaged, NotNumbers
from opcli.host import named_dtype
from opcli.storage.container import Container
from opcli.storage.raw import Bytes, Raw
from opcli.storage.source import Source

TYPES = {
    "BOOL": "?",
    "BF16": "bfloat16",
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
LONGEST_HEADER = 100_000_000  # bytes, as the format has it


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("its header gives a name twice")
    return found


class Safetensors(Container):
    """A safetensors file. Its metadata are the attributes."""

    def __init__(self, data: Bytes, label: str) -> None:
        super().__init__(label, data.version)
        self._data = data
        self._start = 8 + int.from_bytes(data.view(0, 8).tobytes(), "little")
        if self._start > min(data.size, LONGEST_HEADER):
            raise ValueError("it ends inside its header")
        self._header = json.loads(data.view(8, self._start - 8).tobytes(), object_pairs_hook=_without_repeats)
        self._metadata = dict(self._header.pop("__metadata__", None) or {})
        reached = 0
        for begin, end in sorted(entry["data_offsets"] for entry in self._header.values()):
            if begin != reached or end < begin:
                raise ValueError("its tensors overlap, or leave a gap")
            reached = end
        if self._start + reached != data.size:
            raise ValueError(f"its header describes {self._start + reached:,} bytes, and it has {data.size:,}")

    def names(self) -> list[str]:
        return sorted(self._header)

    def attributes(self) -> list[str]:
        return list(self._metadata)

    def attribute(self, name: str) -> Any:
        return self._metadata[name]

    def _open(self, name: str) -> Source:
        label = self.label_of(name)
        entry = self._header[name]
        if entry["dtype"] not in TYPES:
            raise NotNumbers(
                f"{label} holds {entry['dtype']}, which opcli does not read. Save it as float32 or bfloat16"
            )
        begin, end = entry["data_offsets"]
        source = Raw(label, entry["shape"], named_dtype(TYPES[entry["dtype"]]), self._data, self._start + begin)
        if source.nbytes != end - begin:
            raise Damaged(f"{label} is damaged: {end - begin:,} bytes do not have the shape {entry['shape']}")
        return source


open_file = Safetensors
