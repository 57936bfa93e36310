"""The Hugging Face Hub, through huggingface_hub."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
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
    require_length,
)

_HASH_HEADERS = "X-Linked-ETag", "ETag", "X-Xet-Hash"


class _File:
    """What is known of one file on the Hub."""

    def __init__(self, http_url: str) -> None:
        self.http_url = http_url
        self.redirect = RedirectCache()
        # For each reply that was found to be of the right version, the hashes in its headers.
        self.verified_hashes: set[frozenset[str]] = set()


class Hub(Store):
    """The Hub, where a file's version is the hash of its content.

    It does not read through huggingface_hub's file objects. They read 5 MiB at the least, and are
    redirected each time, which the Hub rations.
    """

    PACKAGE = "huggingface_hub"
    CLIENT_RETRIES = True

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        self._files: dict[str, _File] = {}
        self._listing_lock = threading.RLock()
        self._is_listing_stale = False

    def call(self, url: str, action: Callable[[Any, str], Result]) -> Result:
        # One at a time, so that one listing, which the client keeps, serves all of a folder.
        with self._listing_lock:
            if self._is_listing_stale:
                self._file_system().invalidate_cache()
                self._is_listing_stale = False
            # The client does not retry its first request, which asks if the repository exists.
            retries.call_with_retries(lambda: self._file_system().resolve_path(url))
            return super().call(url, action)

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        file = self._file_at(url)
        hub_headers = build_hf_headers(token=self._file_system().token)
        hub_headers.update({"Range": range_header(start, end), "Accept-Encoding": "identity"})

        def request(target: str | None) -> tuple[bytes, str | None]:
            headers = hub_headers
            if target and is_other_server(target, file.http_url):
                headers = without_credentials(hub_headers)
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            reply = get_session().get(target or file.http_url, headers=headers, timeout=timeout)
            hf_raise_for_status(reply)
            hashes = [_hashes_in(hop.headers) for hop in (*reply.history, reply)]
            self._check_version(url, stat, file, hashes)
            data = require_length(reply.content, stat, end - start)
            if reply.history:
                return data, str(reply.url)
            return data, None

        return retries.call_with_retries(lambda: file.redirect.read(request))

    def forget(self, url: str) -> None:
        self._is_listing_stale = True
        if file := self._files.get(url):
            self._files[url] = _File(file.http_url)

    def _file_at(self, url: str) -> _File:
        if file := self._files.get(url):
            return file
        http_url = self.call(url, lambda fs, key: fs.url(key))
        return self._files.setdefault(url, _File(http_url))  # Another thread may have been first.

    def _check_version(
        self, url: str, stat: Stat, file: _File, reply_hashes: list[frozenset[str]]
    ) -> None:
        """Raise unless a reply is of the version in `stat`.

        `reply_hashes` has the hashes of each redirect that led to the reply, and then of the reply.
        """
        final_hashes = reply_hashes[-1]
        names_version = any(stat.version in hashes for hashes in reply_hashes)
        is_verified = len(reply_hashes) == 1 and final_hashes in file.verified_hashes
        if not (names_version or is_verified):
            # Some mirrors give no hashes. There, the listing that each pass starts with must do.
            if final_hashes:
                self._is_listing_stale = True
            current = self.stat(url)
            if current != stat:
                raise OtherVersion(stat.version, current.version)
        file.verified_hashes.add(final_hashes)

    def _parse_version(self, info: Mapping[str, Any]) -> str:
        lfs_info = info.get("lfs") or {}
        for version in (lfs_info.get("sha256"), info.get("blob_id"), info.get("xet_hash")):
            if version:
                return str(version)
        return ""


def _hashes_in(headers: Mapping[str, str]) -> frozenset[str]:
    return frozenset(normalize_etag(headers[name]) for name in _HASH_HEADERS if name in headers)
