"""Keeping the frame indexes of a dataset as sidecars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend
from tfbridge.episodes.index import scanning
from tfbridge.episodes.index.file_format import FrameIndex, FrameIndexFormat, IndexHeader
from tfbridge.episodes.index.schema import IndexColumn
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.offset_index import Extent
from tfbridge.sidecars.store import SidecarStore
from tfbridge.storage.location import Location

_HEADER_CHUNK_BYTES = 1 << 14


class FrameIndexCodec:
    """The sidecar `Codec` of the frame indexes that have these columns."""

    tag = ".frames"

    def __init__(self, columns: Sequence[IndexColumn], backend: Backend) -> None:
        self._format = FrameIndexFormat(columns)
        self._backend = backend.before_forking()
        self._backend.parser()  # Load it before the threads that scan.

    def scan(self, shard: Shard, is_damaged: bool) -> FrameIndex:
        return scanning.scan(shard, self._format.columns, self._backend.parser(), is_damaged)

    def serialize(self, shard: Shard, sidecar: FrameIndex) -> bytes:
        return self._format.serialize(shard.fingerprint, sidecar)

    def deserialize(self, shard: Shard, data: bytes) -> FrameIndex | None:
        return self._format.deserialize(shard.fingerprint, data)

    def summarize(self, shard: Shard, sidecar: FrameIndex) -> IndexHeader:
        return sidecar.header

    def header_reader(self, shard: Shard) -> Callable[[Location], IndexHeader | None]:
        return functools.partial(self._read_header, shard)

    def _read_header(self, shard: Shard, path: Location) -> IndexHeader | None:
        with path.open(_HEADER_CHUNK_BYTES) as file:
            return self._format.read_header(shard.fingerprint, file, path.size)


class FrameIndexes:
    """The frame indexes of one dataset. They hold the records' offsets, so they serve a `Catalog`.

    Attributes:
        store: loads and saves whole indexes.
        heads: the header of each shard whose extent was asked for.
    """

    def __init__(
        self,
        columns: Sequence[IndexColumn],
        backend: Backend,
        directories: Sequence[Location],
        salvages: bool = False,
    ) -> None:
        self.directories = directories
        self.store = SidecarStore(FrameIndexCodec(columns, backend), directories, salvages)
        self.heads: dict[Shard, IndexHeader] = {}

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """Return the extent of each shard. Indexes that are missing are built and stored."""
        self.heads.update(self.store.summaries(shards))
        all_offsets = map(self.offsets, shards)
        return [Extent(len(offsets) - 1, int(offsets[-1]), offsets) for offsets in all_offsets]

    def offsets(self, shard: Shard) -> Ints:
        """Return where each record of a shard starts, and then where the last one ends."""
        return self.heads[shard].offsets
