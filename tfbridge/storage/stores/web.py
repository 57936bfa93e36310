"""Web servers and presigned URLs, through fsspec's session of aiohttp."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from typing import Any

from tfbridge.storage import retries
from tfbridge.storage.stores.routes import Route, is_elsewhere, without_credentials
from tfbridge.storage.stores.store import (
    OtherVersion,
    Stat,
    Store,
    bare,
    byte_range,
    complete,
    ranges_ignored,
)

# Mirrors behind one address may each give the same file another ETag. As that cannot be told from
# a replaced file, a read goes round until it meets the one that it is pinned to.
_MIRROR_TRIES = 64
_FOR_THE_ORIGIN = "auth", "cookies", "params"


class Web(Store):
    """A host whose replies are compared with the pinned size, and ETag or date."""

    PACKAGE = "aiohttp"

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        self._routes: dict[str, Route] = {}
        self._transcoded: set[str] = set()

    def stat(self, url: str) -> Stat:
        # Not HEAD, for which a presigned URL is not signed.
        return retries.retried(lambda: self._run(self._described, url))  # type: ignore[no-any-return]

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        route = self._routes.setdefault(url, Route())
        ask = functools.partial(self._run, self._ranged, url, stat, start, end)
        for _ in range(_MIRROR_TRIES - 1):
            with contextlib.suppress(OtherVersion):
                return retries.retried(lambda: route.read(ask))
        return retries.retried(lambda: route.read(ask))

    def forget(self, url: str) -> None:
        self._routes.pop(url, None)

    def _run(self, coroutine: Any, *arguments: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self._system().loop, coroutine, *arguments)

    async def _described(self, url: str) -> Stat:
        async with self._reply(url, None, {"Range": byte_range(0, 1)}) as reply:
            if reply.status != 416:  # An empty file has no first byte.
                reply.raise_for_status()
            if reply.status == 206:
                await reply.read()  # So that the connection can be kept.
            size = 0 if reply.status == 416 else _size_in(reply)
            return self._stat_of({"type": "file", "size": size, **_validators(reply)})

    async def _ranged(
        self, url: str, stat: Stat, start: int, end: int, link: str | None
    ) -> tuple[bytes, str | None]:
        asked = {"Range": byte_range(start, end)}
        if stat.version.startswith('"'):  # A weak ETag matches nothing.
            asked["If-Match"] = stat.version
        async with self._reply(url, link, asked) as reply:
            found = self._version_in(_validators(reply)) or stat.version
            if reply.status == 412 or (
                reply.ok and stat.version and bare(found) != bare(stat.version)
            ):
                reply.close()  # A new connection may lead to another mirror.
                raise OtherVersion(stat.version)
            reply.raise_for_status()
            if (size := _size_in(reply)) not in (None, stat.size):
                raise OSError(f"the server now has {size} bytes")
            if reply.status != 206 and end - start < stat.size:
                raise ranges_ignored()
            data = complete(await reply.read(), stat, end - start)
            # The session's own credentials would go with every request to the link.
            own = (await self._system().set_session()).headers
            is_kept = reply.history and len(without_credentials(own)) == len(own)
            return data, str(reply.url) if is_kept else None

    @contextlib.asynccontextmanager
    async def _reply(self, url: str, link: str | None, asked: dict[str, str]) -> AsyncIterator[Any]:
        """The reply to a GET, whose body is the bytes as they are stored, and is not read yet."""
        import yarl

        system = self._system()
        session, options = await system.set_session(), dict(system.kwargs)
        headers = {**(options.pop("headers", None) or {}), **asked}
        if link and is_elsewhere(link, url):
            headers = without_credentials(headers)
            options = {key: own for key, own in options.items() if key not in _FOR_THE_ORIGIN}
        elif link and (address := yarl.URL(url)).user:
            link = str(
                yarl.URL(link, encoded=True).with_user(address.user).with_password(address.password)
            )
        target = yarl.URL(link, encoded=True) if link else system.encode_url(url)
        while True:
            is_known = url in self._transcoded
            headers["Accept-Encoding"] = "gzip" if is_known else "identity"
            async with session.get(
                target, headers=headers, auto_decompress=False, **options
            ) as reply:
                # Google decompresses such an object, ranges ignored, unless gzip is accepted.
                if is_known or reply.headers.get("X-Goog-Stored-Content-Encoding") != "gzip":
                    yield reply
                    return
            self._transcoded.add(url)


def _validators(reply: Any) -> dict[str, str | None]:
    return {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}


def _size_in(reply: Any) -> int | None:
    """The size of the whole file, if a reply gives it."""
    if reply.status != 206:
        return reply.content_length  # type: ignore[no-any-return]
    total = reply.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else None
