"""Web servers and presigned URLs, through fsspec's session of aiohttp."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any

from tfbridge.storage import retries
from tfbridge.storage.stores.redirects import RedirectCache, is_other_server, without_credentials
from tfbridge.storage.stores.store import (
    OtherVersion,
    Result,
    Stat,
    Store,
    normalize_etag,
    range_header,
    ranges_ignored_error,
    require_length,
)

# Mirrors behind one address may each give the same file another ETag. As that cannot be told from
# a replaced file, a read is repeated until it meets the mirror that has the wanted one.
_MIRROR_TRIES = 64
_CREDENTIAL_OPTIONS = "auth", "cookies", "params"


class Web(Store):
    """A host whose replies are compared with the expected size, and ETag or date."""

    PACKAGE = "aiohttp"

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        self._redirects: dict[str, RedirectCache] = {}
        self._urls_stored_as_gzip: set[str] = set()

    def stat(self, url: str) -> Stat:
        return retries.call_with_retries(lambda: self._run(self._request_stat, url))

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        redirect = self._redirects.setdefault(url, RedirectCache())
        request = functools.partial(self._run, self._request_range, url, stat, start, end)
        for _ in range(_MIRROR_TRIES - 1):
            with contextlib.suppress(OtherVersion):
                return retries.call_with_retries(lambda: redirect.read(request))
        return retries.call_with_retries(lambda: redirect.read(request))

    def forget(self, url: str) -> None:
        self._redirects.pop(url, None)

    def _run(self, function: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
        """Run an async function on fsspec's event loop, and wait for its result."""
        from fsspec.asyn import sync

        result: Result = sync(self._file_system().loop, function, *arguments)
        return result

    async def _request_stat(self, url: str) -> Stat:
        # A GET of one byte, because a presigned URL is not signed for HEAD.
        async with self._get(url, None, {"Range": range_header(0, 1)}) as reply:
            size: int | None = 0
            # An empty file has no first byte.
            if reply.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                reply.raise_for_status()
                if reply.status == HTTPStatus.PARTIAL_CONTENT:
                    await reply.read()  # So that the connection can be kept.
                size = _file_size(reply)
            return self._parse_stat({"type": "file", "size": size, **_version_headers(reply)})

    async def _request_range(
        self, url: str, stat: Stat, start: int, end: int, target: str | None
    ) -> tuple[bytes, str | None]:
        """Return bytes `start` to `end`, and any redirect that later reads may go straight to."""
        headers = {"Range": range_header(start, end)}
        if stat.version.startswith('"'):  # A weak ETag matches nothing.
            headers["If-Match"] = stat.version
        async with self._get(url, target, headers) as reply:
            if self._is_other_version(reply, stat.version):
                reply.close()  # A new connection may lead to another mirror.
                raise OtherVersion(stat.version)
            reply.raise_for_status()
            size = _file_size(reply)
            if size is not None and size != stat.size:
                raise OSError(f"the server now has {size} bytes")
            if reply.status != HTTPStatus.PARTIAL_CONTENT and end - start < stat.size:
                raise ranges_ignored_error()
            data = require_length(await reply.read(), stat, end - start)
            # The session's own credentials would go with every request to a remembered target.
            session = await self._file_system().set_session()
            if reply.history and len(without_credentials(session.headers)) == len(session.headers):
                return data, str(reply.url)
            return data, None

    def _is_other_version(self, reply: Any, wanted: str) -> bool:
        if reply.status == HTTPStatus.PRECONDITION_FAILED:
            return True
        version = self._parse_version(_version_headers(reply))
        if not (reply.ok and wanted and version):
            return False
        return normalize_etag(version) != normalize_etag(wanted)

    @contextlib.asynccontextmanager
    async def _get(
        self, url: str, target: str | None, extra_headers: dict[str, str]
    ) -> AsyncIterator[Any]:
        """Send a GET to `url`, or to the `target` that it redirects to, and yield the reply.

        Its body is the bytes as they are stored, and is not read yet.
        """
        import yarl

        fs = self._file_system()
        session = await fs.set_session()
        options = dict(fs.kwargs)
        given_headers = options.pop("headers", None) or {}
        headers = {**given_headers, **extra_headers}
        if target and is_other_server(target, url):
            headers = without_credentials(headers)
            for name in _CREDENTIAL_OPTIONS:
                options.pop(name, None)
        elif target:
            target = _copy_user_and_password(url, target)
        address = yarl.URL(target, encoded=True) if target else fs.encode_url(url)
        while True:
            accepts_gzip = url in self._urls_stored_as_gzip
            headers["Accept-Encoding"] = "gzip" if accepts_gzip else "identity"
            async with session.get(
                address, headers=headers, auto_decompress=False, **options
            ) as reply:
                # Google decompresses such an object, ranges ignored, unless gzip is accepted.
                if accepts_gzip or reply.headers.get("X-Goog-Stored-Content-Encoding") != "gzip":
                    yield reply
                    return
            self._urls_stored_as_gzip.add(url)


def _copy_user_and_password(url: str, target: str) -> str:
    """Return `target` with the user and password of `url`, if that has any."""
    import yarl

    source = yarl.URL(url)
    if not source.user:
        return target
    return str(yarl.URL(target, encoded=True).with_user(source.user).with_password(source.password))


def _version_headers(reply: Any) -> dict[str, str | None]:
    return {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}


def _file_size(reply: Any) -> int | None:
    """Return the size of the whole file, if a reply gives it."""
    if reply.status != HTTPStatus.PARTIAL_CONTENT:
        length: int | None = reply.content_length
        return length
    total = reply.headers.get("Content-Range", "").rpartition("/")[2]
    if total.isdigit():
        return int(total)
    return None
