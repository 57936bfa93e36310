"""Random access to all compressed shards at once, which the processes of a host decompress once.

They go into the catalog's *spool*, a temporary file that those processes share. It holds its key,
a byte for each shard that says whether it is ready, and then the shards' uncompressed bytes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection

from tfbridge.host.shared_memory import KEY_BYTES, SharedFile
from tfbridge.records.format.shard import explain_spool_errors
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.local import read_exactly

_READY = b"\1"


class SharedSpool:
    """One pass's reader of the spool. Whoever first needs a shard decompresses it.

    Methods take a shard's `number`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._bounds = catalog.inflated_bounds + KEY_BYTES + len(catalog.shards)
        self._ready: set[int] = set()
        self._shard_locks: dict[int, threading.Lock] = {}

    def read_into(self, number: int, offset: int, into: memoryview) -> None:
        """Fill `into` with a shard's uncompressed bytes from `offset` on."""
        if number not in self._ready:
            self.inflate(number)
        catalog = self._catalog
        position = self._bounds.item(number) + offset
        read_exactly(catalog.shards[number].path, catalog.spool.descriptor, position, into)

    def inflate(self, number: int) -> None:
        """Decompress a shard, unless that is done."""
        shard = self._catalog.shards[number]
        flag_offset = KEY_BYTES + number
        with self._shard_locks.setdefault(number, threading.Lock()):
            if number in self._ready:
                return
            with explain_spool_errors(shard.path):
                spool = self._catalog.spool
            with spool.claimed(flag_offset):
                if spool.read(flag_offset, 1) == _READY:
                    shard.path.read_into(0, memoryview(bytearray(1)))  # Raises if it has changed.
                else:
                    start, end = self._bounds[number : number + 2].tolist()
                    shard.inflate_into(_RegionWriter(spool, start, end), self._catalog.salvages)
                    spool.write(flag_offset, _READY)
            self._ready.add(number)

    def reserve(self, numbers: Collection[int]) -> None:
        """Do nothing, as every shard is kept."""

    def close(self) -> None:
        """Do nothing, as the spool lasts as long as some process has the catalog."""


def hold_spool(catalog: Catalog) -> None:
    """Open the catalog's spool, still empty, so that it outlasts each epoch's workers."""
    if catalog.inflated_bytes:
        with contextlib.suppress(OSError):  # Only a shuffle needs it, which will say so.
            catalog.spool  # noqa: B018


class _RegionWriter:
    """Writes one shard's bytes to the spool, and drops any that would run into the next shard's."""

    def __init__(self, spool: SharedFile, start: int, end: int) -> None:
        self._spool = spool
        self._position = start
        self._end = end

    def write(self, data: bytes) -> int:
        room = max(self._end - self._position, 0)
        self._spool.write(self._position, data[:room])
        self._position += len(data)
        return len(data)

    def flush(self) -> None:
        """Do nothing, as nothing is buffered."""
