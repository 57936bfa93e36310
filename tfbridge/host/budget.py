"""A budget of memory that threads share, for work whose size is known only once it has begun."""

from __future__ import annotations

import threading
import weakref


class ByteBudget:
    """Grants up to `limit` bytes. A grant lasts as long as its holder, so none is ever leaked."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._grants: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def request(self, holder: object, num_bytes: int) -> bool:
        """Grant these bytes to `holder` if they fit, and return whether they did."""
        with self._lock:
            fits = sum(self._grants.values()) + num_bytes <= self._limit
            if fits:
                self._grants[holder] = num_bytes
        return fits
