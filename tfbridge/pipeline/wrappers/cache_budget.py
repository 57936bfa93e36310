"""`cache=`: how much memory a dataset's caches may take, and creating them within it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tfbridge.errors import ArgumentError, require_bytes
from tfbridge.features.cache import MIN_LIMIT, Cache
from tfbridge.features.fields import TensorSpec
from tfbridge.host.memory import total_memory
from tfbridge.version import VERSION

_AUTOMATIC_SHARE = 4  # "auto" takes at most a quarter of the memory.


@dataclass(frozen=True)
class CacheBudget:
    """The bytes that caches may hold. An automatic budget is used only if all samples fit."""

    max_bytes: int = 0
    is_automatic: bool = False

    @classmethod
    def from_argument(cls, cache: object) -> CacheBudget:
        """Check a dataset's `cache=`."""
        # From the total, not from what is free, so that ranks agree on it and find one cache.
        if isinstance(cache, str) and cache == "auto":
            return cls(total_memory() // _AUTOMATIC_SHARE, is_automatic=True)
        if cache is None or cache is False:
            return cls()
        if isinstance(cache, (str, bool)):
            raise ArgumentError(f'cache must be a number of bytes, "auto" or None, not {cache!r}')
        max_bytes = require_bytes("cache", cache)
        return cls(max_bytes and min(max_bytes, total_memory()))

    def share(self, part: int, whole: int) -> CacheBudget:
        """Return the fraction `part / whole` of this budget."""
        return CacheBudget(self.max_bytes * part // whole, self.is_automatic)

    def create_cache(
        self, identity: object, specs: Sequence[TensorSpec], num_samples: int
    ) -> Cache | None:
        """Return a cache of this size, or None if it would be too small to hold anything.

        The processes of a host share a cache if their `identity` has the same repr.
        """
        if self.max_bytes < MIN_LIMIT:
            return None
        name = repr((VERSION, identity))
        return Cache(name, specs, num_samples, self.max_bytes, is_cautious=self.is_automatic)
