"""Random access to compressed shards, by decompressing each once into a nameless temporary file."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Collection
from typing import IO

from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.local import read_exactly

# Threads that read ahead straddle a few shards at once.
_KEPT_IN_ORDER = 4


class InflatedShards:
    """The uncompressed bytes of a catalog's shards, in spools that last until `close`.

    With `keep_all`, every shard goes into one spool. Otherwise each has its own, and only the
    latest few are kept, beside those that are reserved.
    """

    def __init__(self, catalog: Catalog, keep_all: bool) -> None:
        self._catalog, self._keep_all = catalog, keep_all
        self._spools: list[IO[bytes]] = []
        self._places: dict[int, tuple[IO[bytes], int]] = {}  # Each shard's spool and start.
        self._reserved: Collection[int] = ()
        self._inflating: dict[int, threading.Lock] = {}  # For each spool.
        self._closing = threading.Lock()

    def read_into(self, number: int, offset: int, into: memoryview) -> None:
        while not (found := self._borrowed(number)):
            self.inflate(number)
        descriptor, start = found
        try:
            read_exactly(self._catalog.shards[number].path, descriptor, start + offset, into)
        finally:
            os.close(descriptor)

    def reserve(self, numbers: Collection[int]) -> None:
        """Keep these shards' spools, in place of those that were reserved before."""
        self._reserved = numbers

    def inflate(self, number: int) -> None:
        """Decompress a shard, unless that is done."""
        with self._inflating.setdefault(0 if self._keep_all else number, threading.Lock()):
            if number in self._places:
                return
            is_new = not (self._keep_all and self._spools)
            spool = tempfile.TemporaryFile(prefix="tfbridge-") if is_new else self._spools[0]  # noqa: SIM115
            start = spool.seek(0, os.SEEK_END)
            try:
                self._catalog.shards[number].inflate_into(spool, self._catalog.salvages)
            except BaseException:
                if is_new:
                    _discard(spool)
                raise
            with self._closing:
                self._spools += [spool] * is_new
                self._places[number] = spool, start
                reserved = {self._places[n][0] for n in self._reserved if n in self._places}
                self._drop([own for own in self._spools if own not in reserved][:-_KEPT_IN_ORDER])

    def close(self) -> None:
        with self._closing:
            self._drop(self._spools)

    def _drop(self, spools: list[IO[bytes]]) -> None:
        self._spools = [own for own in self._spools if own not in spools]
        self._places = {n: own for n, own in self._places.items() if own[0] not in spools}
        for spool in spools:
            _discard(spool)

    def _borrowed(self, number: int) -> tuple[int, int] | None:
        """A descriptor of the reader's own, as the spool may be closed while it reads."""
        with self._closing:
            place = self._places.get(number)
            return place and (os.dup(place[0].fileno()), place[1])


def _discard(spool: IO[bytes]) -> None:
    spool.raw.close()  # type: ignore[attr-defined]  # Unflushed: its disk may be full.
