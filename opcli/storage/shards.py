"""A table whose consecutive row ranges lie in several files or URLs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.storage import npy, paddle
from opcli.storage.files import Files, is_hdf5, parse
from opcli.storage.remote import RemoteBytes, is_url, redacted
from opcli.storage.remote_file import RemoteFile, collector_paused
from opcli.storage.source import Container, Source, reading


@dataclass
class Shard:
    place: str
    """As it may be shown and recorded."""
    container: Container
    name: str
    source: Source
    remote: RemoteBytes | None


@contextmanager
def _fetching(remote: RemoteBytes | None) -> Iterator[None]:
    """Surrounds each use of a shard. If it is remote and a read fails, that is the cause to name."""
    if remote:
        remote.failure = None
    try:
        with collector_paused() if remote else nullcontext():
            yield
    except InputError:
        if remote and remote.failure:
            raise remote.failure from None
        raise


def _open_url(url: str) -> Container:
    data = RemoteBytes(url)
    file, label = RemoteFile(data), data.label
    with _fetching(data), reading(label):
        head = file.read(32)
        if head.startswith(b"\x93NUMPY"):
            container = npy.open_npy(file, data, label, Path(label).stem)
        elif not head.startswith(b"PK") and is_hdf5(file):
            from opcli.storage import hdf5

            container = hdf5.open_remote(file, label)
        elif paddle.looks_like(head):
            container = paddle.open_variable(data, label, Path(label).stem)
        else:
            raise InputError(
                f"the shard {label} is not HDF5, .npy or a Paddle variable, the formats whose rows can be fetched "
                "alone. (An NPZ's checksum covers a whole member.)"
            )
    container.remote = data
    return container


def open_shard(place: str, table: str, files: Files) -> Shard:
    if is_url(place):
        container, shown = files.remote(place, _open_url), redacted(place)
    else:
        location = parse(place)
        container, shown = files.container(location), str(replace(location, path=Path(os.path.abspath(location.path))))
    remote = container.remote
    with _fetching(remote):
        found = (container, container.names()[0]) if container.single else container.locate(table)
        if not found:
            raise InputError(
                f"the shard {container.label} has no dataset {table}. It holds {', '.join(container.names()[:20])}: "
                "name one with --table-names"
            )
        return Shard(shown, *found, found[0].tensor(found[1]), remote)


class Sharded(Source):
    remote, storage = True, "sharded"

    def __init__(self, name: str, shards: list[Shard]) -> None:
        first = shards[0].source
        for shard in shards:
            if shard.source.shape[1:] != first.shape[1:] or not shard.source.shape:
                raise InputError(
                    f"{shard.source.label} has the shape {list(shard.source.shape)}, and {first.label} "
                    f"{list(first.shape)}: the shards of {name} must have rows of one width"
                )
        types = {shard.source.dtype.newbyteorder("=") for shard in shards}
        narrow = all(dtype.kind not in "biu" and dtype.itemsize <= 4 for dtype in types)
        dtype = types.pop() if len(types) == 1 else np.dtype("f4" if narrow else "f8")
        self.shards, self.starts = shards, list(accumulate((shard.source.rows for shard in shards), initial=0))
        super().__init__(
            f"{name} in {len(shards)} shard{'s' * (len(shards) > 1)}", (self.starts[-1], *first.shape[1:]), dtype
        )
        self.files = {path for shard in shards for path in shard.source.files}

    def take(self, rows: Array) -> Array:
        taken, cuts = np.empty((len(rows), *self.shape[1:]), self.dtype), np.searchsorted(rows, self.starts)
        for shard, start, begin, end in zip(self.shards, self.starts, cuts, cuts[1:], strict=False):
            if end > begin:
                shard.source.threads, shard.source.scattered = self.threads, self.scattered
                with _fetching(shard.remote):
                    taken[begin:end] = shard.source.take(rows[begin:end] - start)
                shard.source.verify()
                if shard.remote:
                    shard.remote.check_unchanged()
        return taken

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def fetched(self) -> int:
        total = 0
        for remote in filter(None, (shard.remote for shard in self.shards)):
            total, remote.fetched = total + remote.fetched, 0
        return total

    def version(self) -> str:
        return repr([(shard.remote.size, shard.remote.version) for shard in self.shards if shard.remote])
