"""Going straight to where a file's address redirects, which halves the requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from tfbridge.storage import retries

_CREDENTIALS = "authorization", "cookie", "proxy-authorization"


class Route:
    """The way to one file. `link` is where its address last led, or None if it answers itself."""

    def __init__(self) -> None:
        self.link: str | None = None
        self._is_known, self._finding = False, threading.Lock()

    def read(self, ask: Callable[[str | None], tuple[bytes, str | None]]) -> bytes:
        """The bytes that `ask` gives for a link, or for None, which is the file's own address.

        With them it gives where it was redirected to.
        """
        if not self._is_known:
            with self._finding:  # Or each thread would be redirected.
                if not self._is_known:
                    data, self.link = ask(None)
                    self._is_known = True
                    return data
        if link := self.link:
            try:
                return ask(link)[0]
            except Exception as error:  # Links expire. The address has the last word.
                self.link = None
                if retries.is_transient(error):
                    raise
        data, self.link = ask(None)
        return data


def is_elsewhere(link: str, url: str) -> bool:
    """Whether a link leads to another server than `url`, which must not get its credentials."""
    first, second = ((own.scheme, own.hostname, own.port) for own in map(urlsplit, (link, url)))
    return first != second


def without_credentials(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _CREDENTIALS}
