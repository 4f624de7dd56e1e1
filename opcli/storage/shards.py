"""A table whose consecutive row ranges lie in several files or URLs."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from opcli.errors import InputError, Option
from opcli.host import Array, native, widened
from opcli.storage.container import Container
from opcli.storage.files import Files
from opcli.storage.formats import FORMATS, format_of, open_as
from opcli.storage.remote import RemoteBytes
from opcli.storage.remote_file import collector_paused
from opcli.storage.source import PLAIN, Access, Source, reading
from opcli.storage.urls import is_url, redacted

LOCAL_SCHEMES = "file", "local"


class Shard(NamedTuple):
    place: str
    """Its path or URL, without credentials."""
    container: Container
    name: str
    source: Source

    def fetching(self) -> AbstractContextManager[None]:
        return _fetching(self.container.remote)


@contextmanager
def _fetching(remote: RemoteBytes | None) -> Iterator[None]:
    """Surrounds each use of a shard. If it is remote and a read fails, that is the cause to name."""
    if remote:
        remote.failure = None
    try:
        with collector_paused if remote else nullcontext():
            yield
    except InputError:
        if remote and remote.failure:
            raise remote.failure from None
        raise


def _open_url(url: str) -> Container:
    data = RemoteBytes(url)
    with _fetching(data), reading(data.label):
        if not (found := format_of(data, f"the shard {data.label}")).remote:
            raise InputError(
                f"the shard {data.label} is {found.name}, whose checksums or compression cover "
                "more than a row. Rows can be "
                f"fetched alone from {', '.join(each.name for each in FORMATS if each.remote)}"
            )
        container = open_as(found, data, data.label)
    container.remote = data
    return container


def rejoined(places: list[str], files: Files) -> list[str]:
    """Shards from a list that was split at every comma. One in a URL's query does not begin another shard."""
    joined = places[:1]
    for place in places[1:]:
        if is_url(joined[-1]) and "?" in joined[-1] and not is_url(place) and not files.parse(place).path.exists():
            joined[-1] += "," + place
        else:
            joined.append(place)
    return joined


def open_shard(place: str, table: str, files: Files) -> Shard:
    if is_url(place) and place.partition(":")[0].lower() in LOCAL_SCHEMES:  # a file is a file, however it is named
        path = place.partition("://")[2]
        path = path.removeprefix("localhost") if urlsplit(place).netloc == "localhost" else path
        place = path if files.parse(path).path.exists() else unquote(path)
    if is_url(place):
        root = files.kept(place, _open_url)
        shown = redacted(place)
    else:
        location = files.parse(place)
        root = files.container(location)
        shown = str(location._replace(path=Path(os.path.abspath(location.path))))
    with _fetching(root.remote):
        found = (root, root.names()[0]) if root.single else root.locate(table)
        if not found:
            raise InputError(
                f"the shard {root.label} has no dataset {table}. It holds {', '.join(root.names()[:20])}: "
                "name one with ",
                Option("table_names"),
            )
        found[0].remote = root.remote
        return Shard(shown, *found, found[0].tensor(found[1]))


class Sharded(Source):
    remote = True
    storage = "sharded"

    def __init__(self, name: str, shards: list[Shard]) -> None:
        first = shards[0].source
        for shard in shards:
            if shard.source.shape[1:] != first.shape[1:] or not shard.source.shape:
                raise InputError(
                    f"{shard.source.label} has the shape {list(shard.source.shape)}, and {first.label} "
                    f"{list(first.shape)}: the shards of {name} must have rows of one width"
                )
        types = {native(shard.source.dtype) for shard in shards}
        if len(types) > 1 and np.dtype(np.uint16) in types:
            raise InputError(
                f"some shards of {name} are uint16, which may stand for bfloat16, and some are "
                "not. Save them in one type"
            )
        narrow = all(dtype.kind not in "biu" and dtype.itemsize <= 4 for dtype in types)
        dtype = types.pop() if len(types) == 1 else np.dtype("f4" if narrow else "f8")
        self.shards = shards
        self.starts = list(accumulate((shard.source.rows for shard in shards), initial=0))
        super().__init__(
            f"{name} in {len(shards)} shard{'s' if len(shards) > 1 else ''}", (self.starts[-1], *first.shape[1:]), dtype
        )
        self.files = {version for shard in shards for version in shard.source.files}
        self._remotes: list[RemoteBytes] = [shard.container.remote for shard in shards if shard.container.remote]

    def take(self, rows: Array, access: Access = PLAIN) -> Array:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        cuts = np.searchsorted(rows, self.starts)
        for shard, start, begin, end in zip(self.shards, self.starts, cuts, cuts[1:], strict=False):
            if end > begin:
                with shard.fetching():
                    part = shard.source.take(rows[begin:end] - start, access)
                taken[begin:end] = part if part.dtype == self.dtype else widened(part)
                shard.source.verify()
                if shard.container.remote:
                    shard.container.remote.check_unchanged()
        return taken

    def read(self, start: int, stop: int, access: Access = PLAIN) -> Array:
        return self.take(np.arange(start, stop), access)

    def fetched(self) -> int:
        total = 0
        for remote in self._remotes:
            total += remote.fetched
            remote.fetched = 0
        return total

    def remote_versions(self) -> list[tuple[int, str]]:
        return [(remote.size, remote.tag) for remote in self._remotes]
