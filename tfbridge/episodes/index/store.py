"""Keeping frame indexes, as those of records are kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend
from tfbridge.episodes.index import scanning
from tfbridge.episodes.index.columns import Column
from tfbridge.episodes.index.stored import FrameIndex, Head, Layout
from tfbridge.records.format.indexes.store import Extent, IndexStore
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import Path
from tfbridge.storage.location import Location

_HEAD_CHUNK = 1 << 14


class FrameStore(IndexStore):
    """The frame indexes of one dataset. They hold the records' offsets, so no other is needed.

    `heads` has that of each shard whose extent was asked for.
    """

    _TAG = ".frames"

    def __init__(
        self,
        columns: Sequence[Column],
        backend: Backend,
        index_dir: Path | None,
        salvages: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(index_dir, salvages, storage_options)
        self.layout = Layout(columns)
        self.heads: dict[Shard, Head] = {}
        self._backend = backend.before_forking()
        self._backend.parser()  # Loaded before the threads that scan.

    def head(self, shard: Shard) -> Head:
        return self.heads.get(shard) or self.heads[shard.known_by_ends()]

    def offsets(self, shard: Shard) -> Ints:
        return self.head(shard).offsets

    def _scan(self, shard: Shard, is_damaged: bool) -> FrameIndex:
        return scanning.scan(shard, self.layout.columns, self._backend.parser(), is_damaged)

    def _serialize(self, shard: Shard, whole: FrameIndex) -> bytes:
        return self.layout.serialize(shard.fingerprint, whole)

    def _deserialize(self, shard: Shard, data: bytes) -> FrameIndex | None:
        return self.layout.deserialize(shard.fingerprint, data)

    def _extent(self, shard: Shard, whole: FrameIndex) -> Extent:
        return self._noted(shard, whole.head)

    def _glance(self, shard: Shard, path: Location) -> Extent | None:
        with path.open(_HEAD_CHUNK) as file:
            head = self.layout.read_head(shard.fingerprint, file, path.size)
        return None if head is None else self._noted(shard, head)

    def _needs_whole(self, shard: Shard) -> bool:
        return False

    def _noted(self, shard: Shard, head: Head) -> Extent:
        self.heads[shard] = head
        return Extent(len(head.steps), int(head.offsets[-1]), head.offsets)
