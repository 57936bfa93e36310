"""Random access to a few compressed shards at a time.

Each is decompressed into a *spool*, which is a temporary file that has no name.
"""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Collection
from typing import IO

from tfbridge.records.format.shard import explain_spool_errors
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.local import read_exactly

# Threads that read ahead straddle a few shards at once.
_MAX_UNRESERVED = 4


class InflatedShards:
    """The uncompressed bytes of a catalog's shards, in spools that last until `close`.

    Only the latest few are kept, beside those that are reserved. Methods take a shard's `number`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._spools: dict[int, IO[bytes]] = {}  # By shard, oldest first.
        self._reserved: Collection[int] = ()
        self._shard_locks: dict[int, threading.Lock] = {}  # Held while decompressing.
        self._spools_lock = threading.Lock()

    def read_into(self, number: int, offset: int, into: memoryview) -> None:
        """Fill `into` with a shard's uncompressed bytes from `offset` on."""
        while (descriptor := self._duplicate_descriptor(number)) is None:
            self.inflate(number)
        try:
            read_exactly(self._catalog.shards[number].path, descriptor, offset, into)
        finally:
            os.close(descriptor)

    def reserve(self, numbers: Collection[int]) -> None:
        """Keep these shards' spools, in place of those that were reserved before."""
        self._reserved = numbers

    def inflate(self, number: int) -> None:
        """Decompress a shard, unless that is done."""
        shard = self._catalog.shards[number]
        with self._shard_locks.setdefault(number, threading.Lock()):
            if number in self._spools:
                return
            with explain_spool_errors(shard.path):
                spool = tempfile.TemporaryFile(prefix="tfbridge-")  # noqa: SIM115
            try:
                shard.inflate_into(spool, self._catalog.salvages)
            except BaseException:
                _discard(spool)
                raise
            with self._spools_lock:
                self._spools[number] = spool
                unreserved = [other for other in self._spools if other not in self._reserved]
                self._drop(unreserved[:-_MAX_UNRESERVED])

    def close(self) -> None:
        with self._spools_lock:
            self._drop(list(self._spools))

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            _discard(self._spools.pop(number))

    def _duplicate_descriptor(self, number: int) -> int | None:
        """Return a new descriptor of a shard's spool, or None if it has none.

        A reader needs its own, as the spool may be closed while it reads.
        """
        with self._spools_lock:
            if number not in self._spools:
                return None
            return os.dup(self._spools[number].fileno())


def _discard(spool: IO[bytes]) -> None:
    """Close a spool without flushing it, as its disk may be full."""
    spool.raw.close()  # type: ignore[attr-defined]
