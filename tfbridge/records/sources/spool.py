"""Random access to compressed shards, by decompressing each once into a nameless temporary file."""

from __future__ import annotations

import os
import tempfile
import threading
from typing import IO

from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.local import read_exactly

# Threads that read ahead straddle a few shards at once.
_KEPT_IN_ORDER = 4


class InflatedShards:
    """The uncompressed bytes of a catalog's shards, in spools that last until `close`.

    With `keep_all`, every shard goes into one spool. Otherwise each has its own, and only the
    latest few are kept.
    """

    def __init__(self, catalog: Catalog, keep_all: bool) -> None:
        self._catalog, self._keep_all = catalog, keep_all
        self._spools: list[IO[bytes]] = []
        self._places: dict[int, tuple[IO[bytes], int]] = {}  # Each shard's spool and start.
        self._inflating, self._closing = threading.Lock(), threading.Lock()

    def read_into(self, number: int, offset: int, into: memoryview) -> None:
        while not (found := self._borrowed(number)):
            with self._inflating:
                if number not in self._places:
                    self._inflate(number)
        descriptor, start = found
        try:
            read_exactly(self._catalog.shards[number].path, descriptor, start + offset, into)
        finally:
            os.close(descriptor)

    def close(self, keep: int = 0) -> None:
        """Close all spools but the latest `keep`."""
        with self._closing:
            while len(self._spools) > keep:
                oldest = self._spools.pop(0)
                self._places = {n: own for n, own in self._places.items() if own[0] is not oldest}
                oldest.raw.close()  # type: ignore[attr-defined]  # Unflushed: its disk may be full.

    def _borrowed(self, number: int) -> tuple[int, int] | None:
        """A descriptor of the reader's own, as the spool may be closed while it reads."""
        with self._closing:
            place = self._places.get(number)
            return place and (os.dup(place[0].fileno()), place[1])

    def _inflate(self, number: int) -> None:
        if not (self._keep_all and self._spools):
            self._spools.append(tempfile.TemporaryFile(prefix="tfbridge-"))  # noqa: SIM115
            self.close(_KEPT_IN_ORDER)
        spool = self._spools[-1]
        start = spool.seek(0, os.SEEK_END)
        self._catalog.shards[number].inflate_into(spool, self._catalog.salvages)
        self._places[number] = spool, start
