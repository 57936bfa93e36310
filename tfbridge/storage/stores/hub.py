"""The Hugging Face Hub, through huggingface_hub."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from tfbridge.storage import retries
from tfbridge.storage.stores.routes import Route, is_elsewhere, without_credentials
from tfbridge.storage.stores.store import (
    OtherVersion,
    Result,
    Stat,
    Store,
    bare,
    byte_range,
    complete,
)

_HASH_HEADERS = "X-Linked-ETag", "ETag", "X-Xet-Hash"


class _File:
    """A file's address and route, and the hashes in the replies that are known to be its own."""

    def __init__(self, address: str) -> None:
        self.address, self.route = address, Route()
        self.hashes: set[frozenset[str]] = set()


class Hub(Store):
    """The Hub, where a file's version is the hash of its content.

    Its own files read 5 MiB at the least, and are redirected each time, which the Hub rations.
    """

    PACKAGE, CLIENT_RETRIES = "huggingface_hub", True

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        self._files: dict[str, _File] = {}
        self._listing, self._is_stale = threading.RLock(), False

    def call(self, url: str, action: Callable[[Any, str], Result]) -> Result:
        # One at a time, so that one listing, which the client keeps, serves all of a folder.
        with self._listing:
            if self._is_stale:
                self._system().invalidate_cache()
                self._is_stale = False
            # The client does not try its first request again, which asks if the repository exists.
            retries.retried(lambda: self._system().resolve_path(url))
            return super().call(url, action)

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        file = self._files.get(url) or self._files.setdefault(url, _File(self.call(url, _address)))
        own = build_hf_headers(token=self._system().token)
        own.update({"Range": byte_range(start, end), "Accept-Encoding": "identity"})

        def ask(link: str | None) -> tuple[bytes, str | None]:
            headers = without_credentials(own) if link and is_elsewhere(link, file.address) else own
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            reply = get_session().get(link or file.address, headers=headers, timeout=timeout)
            hf_raise_for_status(reply)
            self._check(url, stat, file, [*reply.history, reply])
            data = complete(reply.content, stat, end - start)
            return data, str(reply.url) if reply.history else None

        return retries.retried(lambda: file.route.read(ask))

    def forget(self, url: str) -> None:
        self._is_stale = True
        if file := self._files.get(url):
            self._files[url] = _File(file.address)

    def _check(self, url: str, stat: Stat, file: _File, replies: list[Any]) -> None:
        """Raise unless the last of a chain of replies is of the pinned version."""
        *_, last = hashes = [
            frozenset(bare(own.headers[name]) for name in _HASH_HEADERS if name in own.headers)
            for own in replies
        ]
        is_named = any(stat.version in own for own in hashes)
        if not (is_named or (len(replies) == 1 and last in file.hashes)):
            # Some mirrors give no hashes. There, the listing that each pass starts with must do.
            if last:
                self._is_stale = True
            if (now := self.stat(url)) != stat:
                raise OtherVersion(stat.version, now.version)
        file.hashes.add(last)

    def _version_in(self, info: Mapping[str, Any]) -> str:
        large = info.get("lfs") or {}
        return str(large.get("sha256") or info.get("blob_id") or info.get("xet_hash") or "")


def _address(system: Any, key: str) -> str:
    return system.url(key)  # type: ignore[no-any-return]
