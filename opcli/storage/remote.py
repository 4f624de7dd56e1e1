"""Byte ranges of a URL, through fsspec: checked, timed out and retried.

The libraries' messages quote whole URLs, credentials included, so none of their text is passed on.
"""

import atexit
import contextlib
import os
import re
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import numpy as np

from opcli.errors import Damaged, InputError
from opcli.host import Array
from opcli.storage.urls import redacted
from opcli.storage.versions import Version

T = TypeVar("T")
TRIES = 4
FIRST_PAUSE = 0.2  # seconds, doubled each time
TIME_OUT = 10.0  # seconds in which nothing arrives
LONGEST_WAIT = 60.0  # seconds in all that one request waits because the server asks for it
TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504
S3_CAUSES = {
    "ExpiredToken": "its credentials have expired",
    "TokenRefreshRequired": "its credentials have expired",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
}


class Refusal(Exception):
    """A failure, in words that are safe to show."""

    def __init__(self, reason: str, transient: bool = False, wait: float = 0) -> None:
        super().__init__(reason)
        self.transient = transient
        self.wait = wait


def _seconds(retry_after: str | None) -> float:
    """The wait that a Retry-After header asks for, as a number of seconds or as a date."""
    with contextlib.suppress(ValueError, TypeError):
        text = retry_after or ""
        return float(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    return 0


@cache
def _session() -> tuple[Any, Any]:
    """fsspec's event loop, and a session that follows the proxy variables and leaves a redirect's signature alone."""
    import aiohttp
    from fsspec.asyn import get_loop, sync

    async def start() -> Any:
        return aiohttp.ClientSession(trust_env=True, requote_redirect_url=False, auto_decompress=False)

    session = sync(loop := get_loop(), start)
    atexit.register(lambda: sync(loop, session.close, timeout=1))
    return loop, session


os.register_at_fork(after_in_child=_session.cache_clear)


class _Http:
    """fsspec's own `cat_file` takes any reply as the range, and would download all of a file that ignores it."""

    def __init__(self, url: str) -> None:
        from yarl import URL

        self._url = URL(url, encoded="%" in url)
        self._identity = tuple[int, str]((-1, ""))

    def _identified(self, size: int, headers: Any) -> None:
        identity = size, headers.get("ETag") or headers.get("Last-Modified", "")
        self._identity = identity if self._identity[0] < 0 else self._identity
        if identity != self._identity:
            raise Refusal("it changed while it was read")

    async def _get(self, session: Any, start: int, stop: int) -> bytes:
        import aiohttp

        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        patience = aiohttp.ClientTimeout(sock_connect=TIME_OUT, sock_read=TIME_OUT)
        async with session.get(self._url, headers=headers, timeout=patience) as reply:
            if start == 0 and (reply.status == 416 or (reply.status == 200 and reply.content_length == 0)):
                raise Refusal("it is empty")
            if reply.status == 200:  # a server may answer so if the range is the whole file
                if start or (reply.content_length or self._identity[0]) != stop:
                    raise Refusal("its server ignores requests for a range of bytes")
                self._identified(stop, reply.headers)
            elif reply.status == 206:
                sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
                if not sent or int(sent[1]) != start or (reply.content_length or 0) > stop - start:
                    raise Refusal("its server sent another range than the one asked for")
                self._identified(int(sent[2]), reply.headers)
            else:
                what = "it is missing" if reply.status in (404, 410) else "its server refuses"
                what = "its credentials have expired" if b"xpired" in await reply.content.read(2048) else what
                raise Refusal(
                    f"{what} (HTTP {reply.status})",
                    reply.status in TRANSIENT_STATUSES,
                    _seconds(reply.headers.get("Retry-After")),
                )
            return bytes(await reply.content.readexactly(stop - start))

    def read(self, start: int, stop: int) -> bytes:
        from fsspec.asyn import sync

        loop, session = _session()
        return sync(loop, self._get, session, start, stop)

    def identify(self) -> tuple[int, str]:
        """Size and version. A presigned URL allows no HEAD, so this asks for one byte."""
        self.read(0, 1)
        return self._identity


class _Store:
    def __init__(self, url: str) -> None:
        import fsspec

        parts = urlsplit(url)
        options = dict[str, Any]()
        if parts.scheme in ("s3", "s3a"):
            config = {
                "retries": {"total_max_attempts": 1},
                "max_pool_connections": 32,
                "read_timeout": TIME_OUT,
                "connect_timeout": TIME_OUT,
            }
            options["config_kwargs"] = config | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            if parts.password:
                options |= {"key": unquote(parts.username or ""), "secret": unquote(parts.password)}
                url = url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
        self._system, self._path = fsspec.url_to_fs(url, **options)
        self._system.retries = 1

    def read(self, start: int, stop: int) -> bytes:
        return self._system.cat_file(self._path, start=start, end=stop)

    def identify(self) -> tuple[int, str]:
        self._system.invalidate_cache(self._path)
        try:
            info = self._system.info(self._path)
        except OSError as error:
            if _s3_reply(error).get("Error", {}).get("Code") in ("400", "403"):
                self.read(0, 1)  # the reply to a HEAD has no body, and so names no cause
            raise
        if info["type"] != "file" or not info["size"]:
            raise Refusal("it is empty" if info["type"] == "file" else "it is a folder")
        return int(info["size"]), str(info.get("ETag") or info.get("mtime") or "")


def _s3_reply(error: BaseException | None) -> dict[str, Any]:
    while error and not isinstance(getattr(error, "response", None), dict):
        error = error.__cause__
    return getattr(error, "response", {})


def _as_refusal(error: Exception) -> Refusal:
    kind = type(error).__name__
    reply = _s3_reply(error)
    code = reply.get("Error", {}).get("Code")
    status = reply.get("ResponseMetadata", {})
    if isinstance(error, Refusal):
        return error
    if code in S3_CAUSES:
        return Refusal(f"{S3_CAUSES[code]} ({code})")
    if isinstance(error, ImportError):
        return Refusal(
            "its protocol needs a package that is not installed. For HTTP and S3, install the extra [remote]"
        )
    if isinstance(error, FileNotFoundError):
        return Refusal("it is missing")
    if isinstance(error, PermissionError) or "Credentials" in kind:
        return Refusal(f"access is denied ({kind})")
    if number := status.get("HTTPStatusCode"):
        return Refusal(
            f"its server refuses (HTTP {number})",
            number in TRANSIENT_STATUSES,
            _seconds(status.get("HTTPHeaders", {}).get("retry-after")),
        )
    if isinstance(error, ValueError):
        return Refusal(f"the URL or its protocol cannot be used ({kind})")
    if isinstance(error, EOFError) or "Payload" in kind:
        return Refusal("a reply was short", True)
    return Refusal("it timed out" if "Timeout" in kind else f"the connection failed ({kind})", True)


class RemoteBytes:
    gap = 2048
    concurrency = 16
    version: Version | None = None

    def __init__(self, url: str) -> None:
        self.label = redacted(url)
        self.fetched = 0
        self._lock = threading.Lock()
        self.failure: InputError | None = None
        """The last one, since HDF5 may put its own words in the place of a read's."""
        self._arrived = 0.0
        self._reader = self._retried(lambda: _Http(url) if url.lower().startswith("http") else _Store(url))
        self.size, self.tag = self._retried(self._reader.identify)

    def _retried(self, call: Callable[[], T]) -> T:
        attempts = 0
        waited = 0.0
        while True:
            started = time.monotonic()
            try:
                result = call()
                self._arrived = time.monotonic()
                return result
            except Exception as error:
                refusal = _as_refusal(error)
            # A request that starves while others get through, or that is told to wait, has not failed.
            is_starved = "timed out" in str(refusal) and self._arrived > started
            waited += max(refusal.wait, 0)
            if not is_starved and refusal.wait <= 0:
                attempts += 1
            if not refusal.transient or attempts == TRIES or waited > LONGEST_WAIT:
                break
            time.sleep(refusal.wait if refusal.wait > 0 else FIRST_PAUSE * 2 ** max(attempts - 1, 0))
        why = f", in each of {attempts} tries" if attempts > 1 else ""
        if waited > LONGEST_WAIT:
            why = f", and asks to wait for more than {LONGEST_WAIT:.0f} s"
        self.failure = InputError(f"the shard {self.label} cannot be read: {refusal}{why}")
        raise self.failure

    def verify(self) -> None:
        """`check_unchanged` costs a request, so it is called apart."""

    def check_unchanged(self) -> None:
        if self._retried(self._reader.identify) != (self.size, self.tag):
            raise InputError(f"the shard {self.label} changed while it was read")

    def view(self, offset: int, size: int, scattered: bool = False) -> Array:
        def read() -> bytes:
            data = self._reader.read(offset, offset + size)
            with self._lock:
                self.fetched += len(data)
            if len(data) != size:
                raise Refusal(
                    f"a reply was {'short' if len(data) < size else 'not the range asked for'}", len(data) < size
                )
            return data

        if offset + size > self.size:
            raise Damaged(f"the shard {self.label} is damaged or cut short")
        return np.frombuffer(self._retried(read) if size else b"", np.uint8)
