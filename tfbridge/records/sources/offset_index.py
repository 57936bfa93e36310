"""The index that a dataset of records uses: where each record of each shard starts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.records.format import index
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.store import SidecarStore
from tfbridge.storage.location import Location

_KEPT_OFFSETS = 1 << 17  # Over all shards. Beyond that, offsets are loaded when they are needed.


class Extent(NamedTuple):
    """The size of a shard, with its offsets if those were at hand and are few."""

    num_records: int
    num_bytes: int  # Uncompressed.
    offsets: Ints | None = None


class OffsetCodec:
    """The sidecar `Codec` of record offsets. A summary keeps up to `max_kept` of them."""

    tag = ""
    max_kept = 0

    def scan(self, shard: Shard, is_damaged: bool) -> Ints:
        return index.scan_damaged(shard) if is_damaged else index.scan(shard)

    def serialize(self, shard: Shard, sidecar: Ints) -> bytes:
        return index.serialize(shard, sidecar)

    def deserialize(self, shard: Shard, data: bytes) -> Ints | None:
        return index.deserialize(shard, data)

    def summarize(self, shard: Shard, sidecar: Ints) -> Extent:
        offsets = sidecar if len(sidecar) <= self.max_kept else None
        return Extent(len(sidecar) - 1, int(sidecar[-1]), offsets)

    def header_reader(self, shard: Shard) -> Callable[[Location], Extent | None] | None:
        # The header lacks the uncompressed size, which is the last offset.
        return None if shard.compression else functools.partial(_read_header, shard)


def _read_header(shard: Shard, path: Location) -> Extent | None:
    """Read the record count from the header of an index. Return None if that is invalid."""
    with path.open(index.PREAMBLE_BYTES) as file:
        count = index.read_record_count(shard, file.read(index.PREAMBLE_BYTES), path.size)
    return None if count is None else Extent(count, shard.size)


class OffsetIndex:
    """The offsets of the records in some shards, kept as sidecars in `directories`.

    Among very many shards, one that holds a single record gets no sidecar.
    """

    def __init__(self, directories: Sequence[Location], salvages: bool = False) -> None:
        self.directories = directories
        self._codec = OffsetCodec()
        self._store = SidecarStore(self._codec, directories, salvages)

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """Return the extent of each shard. Sidecars that are missing are built and stored."""
        distinct = list(dict.fromkeys(shards))
        self._codec.max_kept = _KEPT_OFFSETS // max(len(distinct), 1)
        stored = self._store.summaries(self._needing_sidecars(distinct))
        return [stored.get(shard) or Extent(1, shard.size) for shard in shards]

    def offsets(self, shard: Shard) -> Ints:
        """Return where each record of a shard starts, and then where the last one ends."""
        if self._needs_sidecar(shard):
            return self._store.load(shard)
        return np.array([0, shard.size])

    def save(self, shards: Sequence[Shard], offsets_of: Callable[[Shard], Ints]) -> None:
        """Store these offsets where datasets look first, or raise."""
        self._store.save(self._needing_sidecars(shards), offsets_of)

    def _needing_sidecars(self, shards: Sequence[Shard]) -> list[Shard]:
        self._store.expect(shards)
        return list(filter(self._needs_sidecar, shards))

    def _needs_sidecar(self, shard: Shard) -> bool:
        return not (shard.is_one_record and self._store.has_many_shards)
