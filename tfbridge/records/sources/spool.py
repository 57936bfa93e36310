"""Random access to a few compressed shards at a time, each in a nameless temporary file."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Collection
from typing import IO

from tfbridge.records.format.shard import spooling
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.local import read_exactly

# Threads that read ahead straddle a few shards at once.
_KEPT_IN_ORDER = 4


class InflatedShards:
    """The uncompressed bytes of a catalog's shards, in spools that last until `close`.

    Only the latest few are kept, beside those that are reserved.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._spools: dict[int, IO[bytes]] = {}  # By shard, oldest first.
        self._reserved: Collection[int] = ()
        self._inflating: dict[int, threading.Lock] = {}
        self._closing = threading.Lock()

    def read_into(self, number: int, offset: int, into: memoryview) -> None:
        while (descriptor := self._borrowed(number)) is None:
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
        with self._inflating.setdefault(number, threading.Lock()):
            if number in self._spools:
                return
            with spooling(shard.path):
                spool = tempfile.TemporaryFile(prefix="tfbridge-")  # noqa: SIM115
            try:
                shard.inflate_into(spool, self._catalog.salvages)
            except BaseException:
                _discard(spool)
                raise
            with self._closing:
                self._spools[number] = spool
                unreserved = [own for own in self._spools if own not in self._reserved]
                self._drop(unreserved[:-_KEPT_IN_ORDER])

    def close(self) -> None:
        with self._closing:
            self._drop(list(self._spools))

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            _discard(self._spools.pop(number))

    def _borrowed(self, number: int) -> int | None:
        """A descriptor of the reader's own, as the spool may be closed while it reads."""
        with self._closing:
            return os.dup(self._spools[number].fileno()) if number in self._spools else None


def _discard(spool: IO[bytes]) -> None:
    spool.raw.close()  # type: ignore[attr-defined]  # Unflushed: its disk may be full.
