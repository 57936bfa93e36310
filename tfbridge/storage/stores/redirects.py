"""Remembering where a file's URL redirects, and going straight there, which halves the requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from tfbridge.storage import retries

_CREDENTIAL_HEADERS = "authorization", "cookie", "proxy-authorization"


class RedirectCache:
    """Remembers where one file's URL last redirected."""

    def __init__(self) -> None:
        self._target: str | None = None  # None if the URL answers itself.
        self._has_read = False
        self._first_read_lock = threading.Lock()

    def read(self, request: Callable[[str | None], tuple[bytes, str | None]]) -> bytes:
        """Return the bytes that `request` gives, using the remembered redirect if there is one.

        `request` takes that target, or None for the file's own URL. It returns the bytes, and where
        it was redirected to, if anywhere.
        """
        if not self._has_read:
            with self._first_read_lock:  # Or each thread would be redirected.
                if not self._has_read:
                    data, self._target = request(None)
                    self._has_read = True
                    return data
        if target := self._target:
            try:
                data, _ = request(target)
                return data
            except Exception as error:  # Targets expire, so the file's own URL decides.
                self._target = None
                if retries.is_transient(error):
                    raise
        data, self._target = request(None)
        return data


def is_other_server(target: str, url: str) -> bool:
    """Return whether a redirect leaves the server of `url`, and so must carry no credentials."""
    return _server_of(target) != _server_of(url)


def without_credentials(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in headers.items() if name.lower() not in _CREDENTIAL_HEADERS
    }


def _server_of(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port
