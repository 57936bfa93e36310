"""Random access to all compressed shards at once, which the processes of a host decompress once."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Collection
from typing import Any

from tfbridge.host.shared_memory import KEY_BYTES, SharedFile
from tfbridge.records.format.shard import spooling
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.local import read_exactly


class SharedSpool:
    """One pass's reader of a catalog's `spool`, which has a flag for each shard, then the shards.

    Whoever first needs a shard decompresses it, and sets its flag.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._starts = catalog.inflated_bounds + KEY_BYTES + len(catalog.shards)
        self._ready: set[int] = set()
        self._inflating: dict[int, threading.Lock] = {}

    def read_into(self, number: int, offset: int, into: memoryview) -> None:
        if number not in self._ready:
            self.inflate(number)
        catalog, start = self._catalog, self._starts.item(number)
        read_exactly(catalog.shards[number].path, catalog.spool.descriptor, start + offset, into)

    def inflate(self, number: int) -> None:
        """Decompress a shard, unless that is done."""
        shard, flag = self._catalog.shards[number], KEY_BYTES + number
        with self._inflating.setdefault(number, threading.Lock()):
            if number in self._ready:
                return
            with spooling(shard.path):
                spool = self._catalog.spool
            with spool.claimed(flag):
                if spool.read(flag, 1) == b"\1":
                    shard.path.read_into(0, memoryview(bytearray(1)))  # Raises if it has changed.
                else:
                    place = _Place(spool, *self._starts[number : number + 2].tolist())
                    shard.inflate_into(place, self._catalog.salvages)  # type: ignore[arg-type]
                    spool.write(flag, b"\1")
            self._ready.add(number)

    def reserve(self, numbers: Collection[int]) -> None:
        """Every shard is kept."""

    def close(self) -> None:
        """The spool lasts as long as some process has the catalog."""


def hold_spool(catalog: Catalog) -> None:
    """Open the catalog's spool, still empty, so that it outlasts each epoch's workers."""
    if catalog.inflated_bytes:
        with contextlib.suppress(OSError):  # Only a shuffle needs it, which will say so.
            catalog.spool  # noqa: B018


class _Place(io.RawIOBase):
    """A writer of one shard's bytes in the spool, which cannot run into the next shard's."""

    def __init__(self, spool: SharedFile, start: int, end: int) -> None:
        self._spool, self._position, self._end = spool, start, end

    def write(self, data: Any) -> int:
        self._spool.write(self._position, data[: max(self._end - self._position, 0)])
        self._position += len(data)
        return len(data)
