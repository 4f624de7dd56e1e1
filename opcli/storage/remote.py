"""Byte ranges of a URL, through fsspec: checked, timed out and retried.

The libraries' messages quote whole URLs, credentials included, so none of their text is passed on.
"""

import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import numpy as np

from opcli.errors import InputError
from opcli.host import Array

T = TypeVar("T")
TRIES, FIRST_PAUSE = 4, 0.2  # seconds, doubled each time
TIME_OUT, LEAST_RATE = 10.0, 100_000  # a request may take these seconds, and one more for so many bytes
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Refusal(Exception):
    """In words that are safe to show."""

    def __init__(self, reason: str, passing: bool = False) -> None:
        super().__init__(reason)
        self.passing = passing


def is_url(place: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", place) is not None


def redacted(url: str) -> str:
    """Without user, password, query and fragment."""
    scheme, _, rest = url.partition("://")
    before_query = re.split(r"[?#]", rest)[0]
    if "@" not in before_query and "@" in rest and re.match(r"[^/\[]*:(?!\d+(/|$))", before_query):
        return f"{scheme}://..."  # the ? or # is part of a password
    return f"{scheme}://{before_query.rpartition('@')[2]}"


class _Http:
    """fsspec's own `cat_file` takes any reply as the range, and would download all of a file that ignores it."""

    def __init__(self, url: str) -> None:
        from fsspec.implementations.http import HTTPFileSystem

        self._system, self._url = HTTPFileSystem(encoded="%" in url), url
        self._identity: tuple[int, str] | None = None

    async def _get(self, start: int, stop: int) -> bytes:
        session, options = await self._system.set_session(), dict(self._system.kwargs)
        headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        async with session.get(self._system.encode_url(self._url), headers=headers, **options) as reply:
            if reply.status == 200:
                raise Refusal("its server ignores requests for a range of bytes")
            if reply.status != 206:
                what = "it is missing" if reply.status in (404, 410) else "its server refuses"
                raise Refusal(f"{what} (HTTP {reply.status})", reply.status in PASSING_STATUSES)
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
            if not sent or int(sent[1]) != start or (reply.content_length or 0) > stop - start:
                raise Refusal("its server sent another range than the one asked for")
            identity = int(sent[2]), reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
            self._identity = self._identity or identity
            if identity != self._identity:
                raise Refusal("it changed while it was read")
            return bytes(await reply.content.readexactly(stop - start))

    def read(self, start: int, stop: int, timeout: float) -> bytes:
        from fsspec.asyn import sync

        return sync(self._system.loop, self._get, start, stop, timeout=timeout)

    def identify(self) -> tuple[int, str]:
        """Size and version. A presigned URL allows no HEAD, so this asks for one byte."""
        self.read(0, 1, TIME_OUT)
        assert self._identity
        return self._identity


class _Store:
    def __init__(self, url: str) -> None:
        import fsspec

        parts, options = urlsplit(url), dict[str, Any]()
        if parts.scheme in ("s3", "s3a"):
            config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32, **config}
            if parts.password:
                options |= {"key": unquote(parts.username or ""), "secret": unquote(parts.password)}
                url = url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
        self._system, self._path = fsspec.url_to_fs(url, **options)
        self._system.retries = 1

    def _within(self, timeout: float) -> dict[str, float]:
        return {"timeout": timeout} if self._system.async_impl else {}

    def read(self, start: int, stop: int, timeout: float) -> bytes:
        return self._system.cat_file(self._path, start=start, end=stop, **self._within(timeout))

    def identify(self) -> tuple[int, str]:
        self._system.invalidate_cache(self._path)
        info = self._system.info(self._path, **self._within(TIME_OUT))
        if info["type"] != "file":
            raise Refusal("it is a folder")
        return int(info["size"]), str(info.get("ETag") or info.get("mtime") or "")


def _as_refusal(error: Exception) -> Refusal:
    kind = type(error).__name__
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ImportError):
        return Refusal(
            "its protocol needs a package that is not installed. For HTTP and S3, install the extra [remote]"
        )
    if isinstance(error, FileNotFoundError):
        return Refusal("it is missing")
    if isinstance(error, PermissionError) or "Credentials" in kind:
        return Refusal(f"access is denied ({kind})")
    if isinstance(error, ValueError):
        return Refusal(f"the URL or its protocol cannot be used ({kind})")
    if isinstance(error, EOFError) or "Payload" in kind:
        return Refusal("a reply was short", True)
    return Refusal("it timed out" if "Timeout" in kind else f"the connection failed ({kind})", True)


class RemoteBytes:
    gap, concurrency = 2048, 16

    def __init__(self, url: str) -> None:
        self.label, self.fetched, self._lock = redacted(url), 0, threading.Lock()
        self.failure: InputError | None = None
        """The last one, since HDF5 may put its own words in the place of a read's."""
        self._reader = self._retried(lambda: _Http(url) if url.lower().startswith("http") else _Store(url))
        self.size, self.version = self._retried(self._reader.identify)

    def _retried(self, call: Callable[[], T]) -> T:
        for attempt in range(1, TRIES + 1):
            try:
                return call()
            except Exception as error:
                refusal = _as_refusal(error)
            if not refusal.passing or attempt == TRIES:
                break
            time.sleep(FIRST_PAUSE * 2 ** (attempt - 1))
        tries = f", in each of {attempt} tries" if attempt > 1 else ""
        self.failure = InputError(f"the shard {self.label} cannot be read: {refusal}{tries}")
        raise self.failure

    def check_unchanged(self) -> None:
        if self._retried(self._reader.identify) != (self.size, self.version):
            raise InputError(f"the shard {self.label} changed while it was read")

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        def read() -> bytes:
            data = self._reader.read(offset, offset + size, TIME_OUT + size / LEAST_RATE)
            with self._lock:
                self.fetched += len(data)
            if len(data) != size:
                raise Refusal(
                    f"a reply was {'short' if len(data) < size else 'not the range asked for'}", len(data) < size
                )
            return data

        if offset + size > self.size:
            raise InputError(f"the shard {self.label} is damaged or cut short")
        return np.frombuffer(self._retried(read) if size else b"", np.uint8)
