"""Many files seen as one numbered sequence of records."""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from tfbridge import moved
from tfbridge.arrays import Ints, run_bounds, run_index
from tfbridge.errors import CorruptRecordError, describe_record
from tfbridge.host import shared_memory
from tfbridge.records.format.payloads import admitted
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.sources.offset_index import Extent, OffsetIndex
from tfbridge.sidecars.stat_cache import remembered_shards
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import Path, Paths
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import Location, any_remote
from tfbridge.storage.naming.listing import Listing

_MAX_PRIVATE_RECORDS = 1 << 17
_NARROW_BYTES = 1 << 32
_MAX_LOADED_FOR_SIZES, _SMALL_RECORD = 16, 4096


class ShardSlice(NamedTuple):
    """Some records of a file, whose number of records is on record in `listed_in`."""

    path: Location
    records: range
    num_records: int
    listed_in: str

    def miscounted(self, found: object) -> CorruptRecordError:
        return CorruptRecordError(
            f"{self.path}: expected {self.num_records} records, as {self.listed_in} says, "
            f"found {found}. Copy both files again, from one preparation of the dataset."
        )


class ShardSlices(tuple[ShardSlice, ...]):
    """The parts of files that metadata selects, which a `Catalog` takes in place of paths."""


class RecordIndex(Protocol):
    """Tells a catalog where the records of its shards are."""

    @property
    def directories(self) -> Sequence[Location]:
        """Where the dataset's sidecars are kept."""

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """Return the size of each shard."""

    def offsets(self, shard: Shard) -> Ints:
        """Return where each record of a shard starts, and then where the last one ends."""


class Catalog:
    """The shards of a dataset, and where each record is. It holds no file open.

    Shard s has the records from `first_records[s]`, which are `stretches[s].records` of its file.
    Only counts are learned at the start. A shard's offsets are loaded when they are first needed,
    into memory that the host's processes share.

    With `salvages`, each damaged place in a file counts as a record that cannot be read. With
    `is_sequential`, nothing needs offsets where metadata gives the counts. `index` replaces the
    usual `OffsetIndex`.
    """

    def __init__(
        self,
        paths: Paths | ShardSlices,
        index_dir: Path | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: DiskCache | None = None,
        salvages: bool = False,
        is_sequential: bool = False,
        index: RecordIndex | None = None,
    ) -> None:
        listed = paths if isinstance(paths, ShardSlices) else ()
        files = [stretch.path for stretch in listed] or find_shards(
            cast(Paths, paths), storage_options, Listing(for_dataset=True)
        )
        self.shards = shards = remembered_shards(files, disk_cache)
        self.salvages, self.disk_cache = salvages, disk_cache
        self.is_remote, is_compressed = any_remote(files), any(s.compression for s in shards)
        self.can_seek = not (self.is_remote or is_compressed)  # Cheaply, that is.
        self.index = index or OffsetIndex(sidecar_directories(index_dir, storage_options), salvages)
        # Metadata that gives the counts spares a download of everything.
        is_spared = listed and self.is_remote and is_sequential
        self.is_indexed = not is_spared or salvages or is_compressed
        if self.is_indexed:
            extents = self.index.extents(shards)
        else:
            extents = [Extent(own.num_records, s.size) for own, s in zip(listed, shards)]
        self.stretches = listed or [
            ShardSlice(shard.path, range(extent.num_records), extent.num_records, "its index")
            for shard, extent in zip(shards, extents)
        ]
        for stretch, extent in zip(self.stretches, extents):
            if extent.num_records != stretch.num_records:
                raise stretch.miscounted(extent.num_records)
        self._file_bytes = [extent.num_bytes for extent in extents]  # Uncompressed.
        self._mean_sizes: Ints = np.array([size // max(count, 1) for count, size, _ in extents])
        self.first_records = run_bounds([len(own.records) for own in self.stretches])
        self.num_records = int(self.first_records[-1])
        self.num_bytes = sum(  # Of a slice, an estimate.
            size * len(own.records) // max(own.num_records, 1)
            for own, size in zip(self.stretches, self._file_bytes)
        )

        self._dtype = np.dtype("u4" if max(self._file_bytes) < _NARROW_BYTES else "i8")
        entries = 2 * len(shards) + self.num_records
        self._private: Ints | None = None
        self._shared: shared_memory.SharedMemory | None = None
        if all(own.num_records == len(own.records) == 1 for own in self.stretches):
            self._private = np.zeros(entries, self._dtype)
            self._private[: len(shards)] = self._private[len(shards) + 1 :: 2] = self._file_bytes
        elif self.num_records <= _MAX_PRIVATE_RECORDS and not self.is_remote:
            self._private = np.zeros(entries, self._dtype)
            for number, extent in enumerate(extents):
                self._load(number, extent.offsets)
        else:
            key, start = hashlib.sha256(self.identity.encode()).digest(), shared_memory.KEY_BYTES
            size, flags = (start + n * self._dtype.itemsize for n in (entries, len(shards)))
            self._shared = shared_memory.SharedMemory.attach(key, size, flags)

    @property
    def identity(self) -> str:
        """A name for these very files, which changes with them even where `digest` does not."""
        files = [(s.fingerprint, own.records) for s, own in zip(self.shards, self.stretches)]
        return repr((files, self.salvages))

    @functools.cached_property
    def inflated_bounds(self) -> Ints:
        """The `run_bounds` of the shards once decompressed, in which plain ones take no room."""
        return run_bounds(
            [n if s.compression else 0 for s, n in zip(self.shards, self._file_bytes)]
        )

    @property
    def inflated_bytes(self) -> int:
        """The size of the compressed shards once decompressed."""
        return int(self.inflated_bounds[-1])

    @functools.cached_property
    def spool(self) -> shared_memory.SharedFile:
        """The temporary file in which the host's processes keep the decompressed shards."""
        key = hashlib.sha256(b"spool" + self.identity.encode()).digest()
        size = shared_memory.KEY_BYTES + len(self.shards)
        return shared_memory.SharedFile.attach(key, size, size)

    @property
    def digest(self) -> str:
        """A hash that tells datasets apart, whatever their paths, times and compression.

        Saved states hold it: never change how it is computed.
        """
        digest = hashlib.sha256()
        for shard, stretch, size in zip(self.shards, self.stretches, self._file_bytes):
            if records := stretch.records:
                digest.update(struct.pack("<QQ", len(records), size) + shard.opening_digest)
                digest.update(struct.pack("<Q", records.start) if records.start else b"")
        return digest.hexdigest()[:32]

    @property
    def samples(self) -> str:
        """A hash of how the files are stored, then a colon, then one of samples from across them.

        Saved states hold it. The second part can be compared only where the first is the same.
        It is empty if the files are remote, or so small that `digest` covers them.
        """
        if not any(shard.samples for shard in self.shards):
            return ""
        storage, content = hashlib.sha256(), hashlib.sha256()
        for shard, stretch in zip(self.shards, self.stretches):
            if stretch.records:
                storage.update(struct.pack("<Q?", shard.size, bool(shard.samples)))
                storage.update((shard.compression or "").encode())
                content.update(shard.samples)
        return f"{storage.hexdigest()[:16]}:{content.hexdigest()[:16]}"

    def spans(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Each record's shard, and its start and end in that file's uncompressed bytes."""
        shards, table = run_index(self.first_records, records), self.table()
        if not (is_loaded := table[shards]).all():
            for number in np.unique(shards[is_loaded == 0]).tolist():
                self._load(number)
        places = records + shards + len(self.shards)
        return shards, table[places].astype(np.int64), table[places + 1].astype(np.int64)

    def sizes(self, records: Ints) -> Ints:
        """The bytes that reading each record takes.

        The mean stands in if all are small, and each shard's if many indexes would have to be
        loaded first.
        """
        largest = self.table()[: len(self.shards)]
        if not largest.all():
            shards: Ints = run_index(self.first_records, records)
            missing = np.unique(shards[largest[shards] == 0])
            if len(missing) > _MAX_LOADED_FOR_SIZES or not self.is_indexed:
                return self._mean_sizes[shards]
        elif largest.max() <= _SMALL_RECORD:
            return np.broadcast_to(self.num_bytes // self.num_records, len(records))
        _, starts, ends = self.spans(records)
        return admitted(ends - starts)

    def mean_size(self, record: int) -> int:
        """The mean bytes of the records in the same shard as this one."""
        return int(self._mean_sizes[run_index(self.first_records, record)])

    def evict(self, records: Ints) -> bool:
        """Drop the kept downloads of records that seem damaged, and say whether there were any."""
        spans = zip(*(own.tolist() for own in self.spans(records))) if self.disk_cache else ()
        plain = ((self.shards[n], span) for n, *span in spans if not self.shards[n].compression)
        return sum(shard.path.evict(*span) for shard, span in plain) > 0

    def describe(self, record: int) -> str:
        """Where a record is: its file, its number there and its byte offset."""
        (number,), (offset,), _ = self.spans(np.array([record]))
        shard, within = self.shards[number], int(record - self.first_records[number])
        return describe_record(
            shard.path, self.stretches[number].records[within], offset, bool(shard.compression)
        )

    def table(self) -> Ints:
        """Each shard's largest frame, or 0 until it is loaded; then each one's offsets and end."""
        if self._shared is None:
            return cast(Ints, self._private)
        return np.frombuffer(self._shared.data, self._dtype, offset=shared_memory.KEY_BYTES)

    def _load(self, number: int, offsets: Ints | None = None) -> None:
        table, stretch = self.table(), self.stretches[number]
        offsets = self.index.offsets(self.shards[number]) if offsets is None else offsets
        if len(offsets) - 1 != stretch.num_records:
            raise stretch.miscounted(len(offsets) - 1)
        own = offsets[stretch.records.start : stretch.records.stop + 1]
        at = int(len(self.shards) + number + self.first_records[number])
        largest = np.diff(own).max(initial=1)
        if self._shared is None:
            table[at : at + len(own)], table[number] = own, largest
        else:
            start = shared_memory.KEY_BYTES + at * self._dtype.itemsize
            self._shared.write(start, own.astype(self._dtype).tobytes())
            with self._shared.locked():  # Makes the offsets visible before their flag.
                table[number] = largest


moved.keep_old_names(__name__)
